-- Returns a page of dead letters, and whether more follow.

local page, bytes, entry = {}, 0, copy_after(LETTERS, request.after)
while entry and #page < request.limit and bytes < request.max_bytes do
  page[#page + 1] = entry
  bytes = bytes + size_of(entry)
  entry = copy_after(LETTERS, entry[1])
end
return { page, entry and 1 or 0 }
