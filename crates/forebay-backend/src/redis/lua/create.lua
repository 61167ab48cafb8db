-- Says whether the topic exists, having created it if the request allows. KEYS[2] marks a stream that Forebay made.

local kind = redis.call('TYPE', KEYS[1]).ok
if kind == 'stream' then return 1 end
if kind ~= 'none' then return redis.error_reply('WRONGTYPE the key ' .. KEYS[1] .. ' is a ' .. kind .. ', not a stream') end
if not request.create then return request.index and redis.call('EXISTS', request.index) or 0 end

-- The only way to make a stream without adding an entry.
redis.call('XGROUP', 'CREATE', KEYS[1], 'forebay', '0', 'MKSTREAM')
redis.call('XGROUP', 'DESTROY', KEYS[1], 'forebay')
redis.call('SET', KEYS[2], cjson.encode({ added = 0, last = '0-0' }))
return 1
