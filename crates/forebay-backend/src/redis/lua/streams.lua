-- What every script on a topic starts with. KEYS[1] is the topic's stream, and ARGV[1] the request, as JSON.
--
-- A suffix names one of the topic's streams, as it ends an event's id: "" is the base stream, and ":KEY",
-- percent-encoded, is a key's.

local request = cjson.decode(ARGV[1])
-- Forebay's groups, the record of `naming.lua`, the groups whose state Redis may have lost, and the list of servers.
local MEMBERS, NAMING, AFFECTED, SERVERS = unpack(KEYS, #KEYS - 3)

local function now_micros()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

local function whole(number)
  return string.format('%.0f', math.floor(number))
end

local function stream_of(suffix)
  return KEYS[1] .. suffix:gsub('%%(%x%x)', function(hex) return string.char(tonumber(hex, 16)) end)
end

-- An id's halves are 64 bits each, which is more than a Lua number holds.
local function sortable(id)
  local time, sequence = id:match('(%d+)-(%d+)')
  return ('0'):rep(20 - #time) .. time .. ('0'):rep(20 - #sequence) .. sequence
end

local function before(one, other)
  return sortable(one) < sortable(other)
end

local function named(flat)
  local fields = {}
  for index = 1, #flat, 2 do fields[flat[index]] = flat[index + 1] end
  return fields
end

local function size_of(entry)
  local size, fields = 0, entry[2]
  for index = 2, #fields, 2 do size = size + #fields[index] end
  return size
end

local function is_stream(stream)
  return redis.call('TYPE', stream).ok == 'stream'
end

local function refuse_other_type(stream)
  local kind = redis.call('TYPE', stream).ok
  if kind == 'stream' or kind == 'none' then return end
  error(redis.error_reply('WRONGTYPE the key ' .. stream .. ' is a ' .. kind .. ', not a stream'))
end

local function measure(stream)
  if not is_stream(stream) then return nil end
  local info = named(redis.call('XINFO', 'STREAM', stream))
  return {
    added = info['entries-added'],
    length = info['length'],
    first = info['first-entry'] and info['first-entry'][1] or nil,
    last = info['last-generated-id'],
    deleted = info['max-deleted-entry-id'],
  }
end

local function groups_of(stream)
  local groups = {}
  for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
    local group = named(flat)
    groups[group.name] = { cursor = group['last-delivered-id'], pending = group.pending }
  end
  return groups
end

local function entry_at(stream, id)
  return is_stream(stream) and redis.call('XRANGE', stream, id, id)[1] or nil
end

local function id_after(stream, id)
  -- Redis refuses a range that starts past the greatest id.
  if id == '18446744073709551615-18446744073709551615' then return nil end
  local entry = redis.call('XRANGE', stream, '(' .. id, '+', 'COUNT', 1)[1]
  return entry and entry[1]
end

-- Calls `command` with any number of last arguments; Lua can spread only a few thousand at once.
local function call_with(arguments, ...)
  for from = 1, #arguments, 1000 do
    local command = { ... }
    for index = from, math.min(from + 999, #arguments) do command[#command + 1] = arguments[index] end
    redis.call(unpack(command))
  end
end

