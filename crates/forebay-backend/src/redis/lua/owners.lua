-- Leases, their control values and the list of servers. ARGV[1] is the request, as JSON, and names one of these actions.

local request, actions = cjson.decode(ARGV[1]), {}
local SERVERS, EPOCH, CONTROLS = unpack(KEYS, 1, 3)

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function holds(lease)
  return redis.call('HGET', lease.key, 'holder') == lease.holder
end

-- Returns {epoch, control}, or {nil, the owner's URL}.
function actions.claim()
  local key = request.lease.key
  local holder, url = unpack(redis.call('HMGET', key, 'holder', 'url'))
  local is_abandoned = holder and request.retake and holder:sub(1, #request.retake) == request.retake
  if holder and not is_abandoned then return { false, url } end
  redis.call('HSET', key, 'holder', request.lease.holder, 'url', request.url)
  redis.call('PEXPIRE', key, request.term)
  -- Starting from the time keeps epochs rising on a server that has lost its data.
  redis.call('SET', EPOCH, string.format('%d', now()), 'NX')
  return { redis.call('INCR', EPOCH), redis.call('HGET', CONTROLS, request.subscription) }
end

function actions.renew()
  local renewed = {}
  for index, lease in ipairs(request.leases) do
    renewed[index] = holds(lease) and redis.call('PEXPIRE', lease.key, request.term) or 0
  end
  return renewed
end

function actions.release()
  return holds(request.lease) and redis.call('DEL', request.lease.key) or 0
end

function actions.save_control()
  if not holds(request.lease) then return redis.error_reply('FENCED the subscription has another owner') end
  if not request.control then return redis.call('HDEL', CONTROLS, request.subscription) end
  return redis.call('HSET', CONTROLS, request.subscription, request.control)
end

-- Returns each live server as {url, subscriptions}; and each offered subscription that another holds, with its URL.
function actions.announce()
  local time, peers = now(), {}
  local me = { at = time, subscriptions = request.subscriptions, knows_tags = true }
  redis.call('HSET', SERVERS, request.url, cjson.encode(me))
  redis.call('PEXPIRE', SERVERS, request.term)
  local servers = redis.call('HGETALL', SERVERS)
  for index = 1, #servers, 2 do
    local server = cjson.decode(servers[index + 1])
    if math.abs(time - server.at) > request.term then
      redis.call('HDEL', SERVERS, servers[index])
    else
      peers[#peers + 1] = { servers[index], server.subscriptions }
    end
  end
  local held = {}
  for _, name in ipairs(#peers > 1 and request.subscriptions or {}) do
    local holder, url = unpack(redis.call('HMGET', request.lease_prefix .. name, 'holder', 'url'))
    if holder and holder:sub(1, #request.instance) ~= request.instance then
      held[#held + 1] = name
      held[#held + 1] = url
    end
  end
  return { peers, held }
end

return actions[request.action]()
