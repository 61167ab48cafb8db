-- Says of each {event id, entry, suffix} in `request.events` whether the subscription has finished it: 0 if not, 1 as a
-- dead letter, 2 otherwise.

local answers, progress_by_suffix, naming = {}, {}, read_naming()

local function finished(event, id, suffix)
  if event_id(naming, id, suffix) ~= event then return 0 end
  progress_by_suffix[suffix] = progress_by_suffix[suffix] or load_progress(suffix)
  local progress, stream = progress_by_suffix[suffix], stream_of(suffix)
  if not progress or before(progress.cursor, id) or not before(progress.start or '0-0', id) then return 0 end
  if not is_stream(stream) or redis.call('XPENDING', stream, GROUP, id, id, 1)[1] then return 0 end
  if copy_keys(REDRIVEN, event)[1] then return 0 end
  return copy_keys(LETTERS, event)[1] and 1 or 2
end

for index, event in ipairs(request.events) do answers[index] = finished(unpack(event)) end
return answers
