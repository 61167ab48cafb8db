-- Returns the database's origin and count of checks, and whether it has lost data since they were as in the request.

local request = cjson.decode(ARGV[1])
local origin, count = unpack(redis.call('HMGET', KEYS[1], 'origin', 'count'))
count = tonumber(count) or 0
local has_lost = request.origin and (origin ~= request.origin or count < request.count)

if not origin then
  origin = request.fresh_origin
  redis.call('HSET', KEYS[1], 'origin', origin)
end
if request.counts then count = redis.call('HINCRBY', KEYS[1], 'count', 1) end
return { origin, count, has_lost and 1 or 0 }
