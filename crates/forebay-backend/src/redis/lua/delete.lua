-- Deletes the topic's stream if Forebay made it. KEYS[2] marks such a stream.

if not is_ours(KEYS[2]) then return 0 end
-- With groups and no record, the next stream of this name would pass for an earlier release's.
if redis.call('EXISTS', MEMBERS) == 0 and not request.has_keys then redis.call('UNLINK', NAMING) end
return redis.call('UNLINK', KEYS[1], KEYS[2])
