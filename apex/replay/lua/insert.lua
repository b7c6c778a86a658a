#!lua
-- Store blocks, evicting the oldest whole blocks to make room. A resend stores nothing and gets the same ids.
--
-- ARGV[2], ARGV[3]  the fence's holder and generation ('' for none)
-- ARGV[4], ARGV[5]  the writer's token, and the number of this insert among the writer's
-- ARGV[6]           the largest of the priorities
-- ARGV[7]           the items' table entries; no more than the shard's capacity
-- ARGV[8]           1 if they are imported, and 0 if a writer has made them
-- ARGV[9...]        the blocks
-- Returns the epoch and first counter of the items, and the shard's next counter.

local token, sequence, entries = ARGV[4], tonumber(ARGV[5]), ARGV[7]
local count = #entries / ENTRY_BYTES
local TOKEN_SECONDS = 86400

local receipt = redis.call('HGET', RECEIPTS, token)
if receipt then
  local last_sequence, last_epoch, last_first = struct.unpack('<ddd', receipt)
  -- A lower number is a copy that the network delayed. Nobody is waiting for its reply.
  if sequence <= last_sequence then return {last_epoch, last_first, next_counter} end
end
local refusal = fenced(ARGV[2], ARGV[3])
if refusal then return refusal end

-- Find what must go before the first write, since a script that fails is not rolled back.
local evicted = {}
while next_counter + count - oldest > capacity do
  local at = (oldest % capacity) * ENTRY_BYTES + 5
  local items = string.byte(redis.call('GETRANGE', TABLE, at, at)) or 0
  if items == 0 then return redis.error_reply("ERR the replay's table is damaged") end
  evicted[#evicted + 1] = oldest
  oldest = oldest + items
end

for _, counter in ipairs(evicted) do redis.call('HDEL', BLOCKS, counter) end
local first = next_counter
for i = 9, #ARGV do
  redis.call('HSET', BLOCKS, next_counter, ARGV[i])
  next_counter = next_counter + string.byte(entries, (next_counter - first + 1) * ENTRY_BYTES)
end

local slot = first % capacity
local before_wrap = (capacity - slot) * ENTRY_BYTES
redis.call('SETRANGE', TABLE, slot * ENTRY_BYTES, string.sub(entries, 1, before_wrap))
if #entries > before_wrap then redis.call('SETRANGE', TABLE, 0, string.sub(entries, before_wrap + 1)) end

note_priority(ARGV[6])
redis.call('HSET', STATE, 'oldest', oldest, 'next', next_counter)
if ARGV[8] == '1' then redis.call('HINCRBY', STATE, 'imported', count) end
journal(count, 'insert', first, entries)

local now = tonumber(redis.call('TIME')[1])
redis.call('HSET', RECEIPTS, token, struct.pack('<ddd', sequence, epoch, first))
redis.call('ZADD', WRITERS, now, token)
for _, idle in ipairs(redis.call('ZRANGEBYSCORE', WRITERS, 0, now - TOKEN_SECONDS, 'LIMIT', 0, 8)) do
  redis.call('HDEL', RECEIPTS, idle)
  redis.call('ZREM', WRITERS, idle)
end
return {epoch, first, next_counter}
