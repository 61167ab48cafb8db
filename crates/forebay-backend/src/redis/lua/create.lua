-- Says whether the topic exists, having created it if the request allows. KEYS[2] marks a stream that Forebay made.

refuse_other_type(KEYS[1])
local has_keys = request.index and redis.call('EXISTS', request.index) == 1
local exists = is_stream(KEYS[1])
if not (exists or has_keys or request.create) then return 0 end
local naming = load_naming()
if exists or not request.create then return 1 end

if naming.tag then
  retag(naming)
  save_naming(naming)
end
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
