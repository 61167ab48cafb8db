-- Returns how the topic's events are named, and the entry that the request asks for, if it does.

return { select(2, load_naming()), request.entry and entry_at(stream_of(request.suffix), request.entry) or false }
