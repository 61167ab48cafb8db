-- Deletes all that a subscription has at this topic, but for a group that it took over from someone else.

local owner = redis.call('HGET', STATE, 'subscription')
if owner and owner ~= request.subscription then return 0 end
redis.call('SREM', AFFECTED, GROUP)
if not owner then return 0 end
if not redis.call('HGET', STATE, 'adopted') then
  for _, suffix in ipairs(redis.call('HKEYS', PROGRESS)) do
    if is_stream(stream_of(suffix)) then redis.call('XGROUP', 'DESTROY', stream_of(suffix), GROUP) end
  end
end
redis.call('SREM', MEMBERS, GROUP)
return redis.call('UNLINK', STATE, PROGRESS, TRIES, LETTERS, REDRIVEN, COPIES, ADJUSTMENTS)
