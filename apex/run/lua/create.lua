#!lua
-- Create a run, unless there is one.
--
-- KEYS[1]  the run's state
-- ARGV     its first fields and values, the manifest among them
-- Returns the manifest that is stored.

if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('HSET', KEYS[1], unpack(ARGV)) end
return redis.call('HGET', KEYS[1], 'manifest')
