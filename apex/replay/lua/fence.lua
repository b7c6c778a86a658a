#!lua flags=allow-oom
-- Raise a holder's generation, so that earlier generations can no longer write to this shard.
--
-- ARGV[2], ARGV[3]  the holder and its generation

return fenced(ARGV[2], ARGV[3]) or redis.call('HSET', FENCES, ARGV[2], ARGV[3])
