#!lua flags=allow-oom
-- Set priorities, in order. Those of evicted items, or of another epoch, are dropped and counted.
--
-- ARGV[2], ARGV[3]  the fence's holder and generation ('' for none)
-- ARGV[4]           the epoch of the ids
-- ARGV[5]           the largest of the priorities
-- ARGV[6]           the counters, as float64
-- ARGV[7]           the priorities, as float32
-- Returns how many were dropped.

local refusal = fenced(ARGV[2], ARGV[3])
if refusal then return refusal end

local counters, priorities = ARGV[6], ARGV[7]
local count = #priorities / 4
local dropped = count
if tonumber(ARGV[4]) == epoch then
  local call, read, sub, format = redis.call, struct.unpack, string.sub, string.format
  for i = 0, count - 1 do
    local counter = read('<d', counters, 8 * i + 1)
    if counter >= oldest and counter < next_counter then
      call('SETRANGE', TABLE, format('%d', (counter % capacity) * ENTRY_BYTES), sub(priorities, 4 * i + 1, 4 * i + 4))
      dropped = dropped - 1
    end
  end
end

if dropped < count then
  note_priority(ARGV[5])
  journal(count, 'update', counters, priorities)  -- A mirror skips the same items, by the same rule.
end
if dropped > 0 then redis.call('HINCRBY', STATE, 'dropped', dropped) end
return dropped
