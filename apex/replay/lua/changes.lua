#!lua flags=allow-oom
-- Read the shard's counters and, at the same instant, the start of what a mirror has missed.
--
-- ARGV[2]  the mirror's position in the journal
-- ARGV[3]  the most journal entries to return
-- Returns the epoch, the oldest and next counters, the journal's position, and the entries.

local entries = {}
if tonumber(ARGV[3]) > 0 and tonumber(ARGV[2]) < position then
  entries = redis.call('XRANGE', JOURNAL, ARGV[2] .. '-1', '+', 'COUNT', ARGV[3])
end
return {epoch, oldest, next_counter, position, entries}
