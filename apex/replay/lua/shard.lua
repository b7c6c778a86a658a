-- Shared by the scripts of a shard.
--
-- KEYS     the shard's keys, as named below
-- ARGV[1]  the replay's uid

local STATE, BLOCKS, TABLE, JOURNAL, RECEIPTS, WRITERS, FENCES = unpack(KEYS)
local ENTRY_BYTES = 6  -- a table entry: float32 priority, uint8 offset in the block, uint8 items in the block
local EPOCHS = 32768

-- `..` keeps only 14 digits of a number.
local function digits(number)
  return string.format('%d', number)
end

local stored = redis.call('HMGET', STATE, 'uid', 'server', 'epoch', 'capacity', 'oldest', 'next', 'position', 'top')
if stored[1] ~= ARGV[1] then
  return redis.error_reply('APEX_MISSING the replay is gone: it was deleted, or the server restarted without it')
end
local epoch, capacity, oldest, next_counter, position, top =
  tonumber(stored[3]), tonumber(stored[4]), tonumber(stored[5]), tonumber(stored[6]), tonumber(stored[7]), stored[8]

-- A server that restarted may count the same numbers again, so it starts a new epoch. The number is a hash,
-- because two restarts from one snapshot would count up to the same one.
local server = string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')
if server ~= stored[2] then
  local drawn = tonumber(string.sub(redis.sha1hex(server .. ARGV[1]), 1, 7), 16)
  epoch = (epoch + 1 + drawn % (EPOCHS - 1)) % EPOCHS
  redis.call('HSET', STATE, 'server', server, 'epoch', epoch)
end

-- The error for a holder that a later generation has replaced, or nil.
local function fenced(holder, generation)
  if holder ~= '' and tonumber(redis.call('HGET', FENCES, holder) or 0) > tonumber(generation) then
    return redis.error_reply('APEX_REPLACED another process has taken over as ' .. holder)
  end
end

-- Log a change to `count` items. An entry's id is the number of items changed so far, so that a reader
-- sees a gap, and the journal is capped by its content. A reader further behind is better off reloading.
local function journal(count, kind, first, second)
  position = position + count
  local keep = math.min(math.max(capacity, 16384), 262144)
  redis.call('XADD', JOURNAL, 'MINID', '~', digits(math.max(0, position - keep)), digits(position) .. '-0',
    'kind', kind, 'oldest', oldest, 'counters', first, 'values', second)
  redis.call('HSET', STATE, 'position', position, 'top', top)
end

local function note_priority(priority)
  if tonumber(priority) > tonumber(top) then top = priority end
end
