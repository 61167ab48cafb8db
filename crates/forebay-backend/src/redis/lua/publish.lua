-- Appends events, but not those whose idempotency key is known. Returns each one's id and whether it is a
-- duplicate, or nil if the stream is missing. Their fields follow the request in ARGV.

if redis.call('EXISTS', KEYS[1]) == 0 then return nil end
local answers, from, naming = {}, 2, load_naming()
for index, event in ipairs(request.events) do
  local id = event.seen and redis.call('GET', event.seen)
  answers[index] = { id, id and 1 or 0 }
  if not id then
    local entry_id = redis.call('XADD', KEYS[1], '*', unpack(ARGV, from, from + event.arguments - 1))
    answers[index][1] = event_id(naming, entry_id, '')
    if event.seen then redis.call('SET', event.seen, answers[index][1], 'PX', request.window) end
  end
  from = from + event.arguments
end
return answers
