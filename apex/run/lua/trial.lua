#!lua flags=allow-oom
-- Open, change or close the learner's trial, together with the weights that it is of.
--
-- KEYS[5]  the candidate
-- ARGV[4]  the learner's generation
-- ARGV[5]  the trial as JSON, or '' to close it
-- ARGV[6]  the trial's id
-- ARGV[7]  the candidate's weights, or '' to leave them

local refusal = replaced(ARGV[4])
if refusal then return refusal end

if ARGV[5] == '' then
  redis.call('UNLINK', KEYS[5])
elseif ARGV[7] ~= '' then
  redis.call('HSET', KEYS[5], 'trial', ARGV[6], 'tensors', ARGV[7])
end
redis.call('HSET', STATE, 'trial', ARGV[5])
