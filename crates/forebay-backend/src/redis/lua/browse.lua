-- Lists the entries of several streams in the order of id and then suffix, or the reverse, as {suffix, entry}.
-- Returns how they are named, and the list.

local backward, heads = request.backward, {}

-- Keeps `heads` sorted, with the next entry to list at its end.
local function advance(suffix, from)
  local stream = stream_of(suffix)
  if not is_stream(stream) then return end
  local range = redis.pcall(backward and 'XREVRANGE' or 'XRANGE', stream, from, backward and '-' or '+', 'COUNT', 1)
  -- Redis refuses a range that starts beyond either end of all ids.
  if range.err and not range.err:find('interval') then error(range) end
  if not range[1] then return end
  local head = { order = sortable(range[1][1]) .. suffix, suffix = suffix, entry = range[1] }
  local low, high = 1, #heads + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if (heads[middle].order < head.order) == backward then low = middle + 1 else high = middle end
  end
  table.insert(heads, low, head)
  if #heads > request.limit then table.remove(heads, 1) end
end

for _, suffix in ipairs(request.suffixes) do
  advance(suffix, backward and '+' or (suffix > request.after_suffix and '' or '(') .. request.after)
end
local listed, bytes = {}, 0
while #heads > 0 and #listed < request.limit and bytes < request.max_bytes do
  local head = table.remove(heads)
  listed[#listed + 1] = { head.suffix, head.entry }
  bytes = bytes + size_of(head.entry)
  advance(head.suffix, '(' .. head.entry[1])
end
return { select(2, load_naming()), listed }
