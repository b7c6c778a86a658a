#!lua flags=allow-oom
-- Give a lease up, so that a successor need not wait. A replaced caller changes nothing.
--
-- ARGV[4]  the caller's generation

if not replaced(ARGV[4]) then
  lease.left = now
  save_lease(0)
end
