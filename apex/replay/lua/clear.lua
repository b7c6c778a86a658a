#!lua flags=allow-oom
-- Evict every item. The server frees their memory in the background.

redis.call('UNLINK', BLOCKS, TABLE, JOURNAL)
-- With the server forgotten, the next script starts a new epoch, and so mirrors reload.
redis.call('HSET', STATE, 'oldest', next_counter, 'server', '')
