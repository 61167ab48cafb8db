-- Says whether the topic exists, having created it if the request allows. KEYS[2] marks a stream that Forebay made.

local kind = redis.call('TYPE', KEYS[1]).ok
if kind == 'stream' then return 1 end
if kind ~= 'none' then return redis.error_reply('WRONGTYPE the key ' .. KEYS[1] .. ' is a ' .. kind .. ', not a stream') end
local has_keys = request.index and redis.call('EXISTS', request.index) == 1
if not request.create then return has_keys and 1 or 0 end

-- The only way to make a stream without adding an entry.
redis.call('XGROUP', 'CREATE', KEYS[1], 'forebay', '0', 'MKSTREAM')
redis.call('XGROUP', 'DESTROY', KEYS[1], 'forebay')
-- A topic that has keys already is someone else's, and our retention must not reach its events.
if has_keys then
  redis.call('DEL', KEYS[2])
else
  redis.call('SET', KEYS[2], cjson.encode({ added = 0, last = '0-0' }))
end
return 1
