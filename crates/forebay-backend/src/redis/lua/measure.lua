-- Measures streams; a survey also asks what memory they take.

local measures = {}
for _, suffix in ipairs(request.suffixes) do
  local stream = stream_of(suffix)
  measures[suffix] = measure(stream)
  if measures[suffix] and request.survey then
    -- Some hosted servers refuse this command.
    measures[suffix].bytes = tonumber(redis.pcall('MEMORY', 'USAGE', stream))
  end
end
return cjson.encode(measures)
