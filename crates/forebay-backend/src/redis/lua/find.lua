-- Returns the state of an event that this attachment has not read, with its letter if it is dead.

local id, stream = request.entry, stream_of(request.suffix)
local letter = table.remove(copies_of(LETTERS, request.id))
if letter then return { 'dead', letter } end
if copies_of(REDRIVEN, request.id)[1] then return { 'unread', false } end
if event_id(read_naming(), id, request.suffix) ~= request.id or not entry_at(stream, id) then return { 'unknown', false } end

local progress = load_progress(request.suffix)
if not progress or before(progress.cursor, id) or redis.call('XPENDING', stream, GROUP, id, id, 1)[1] then
  return { 'unread', false }
end
return { before(progress.start or '0-0', id) and 'finished' or 'unknown', false }
