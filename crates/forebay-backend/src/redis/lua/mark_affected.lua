-- Records that Redis may have lost what it had of these groups. Each finds that out when it is next made or attached.

local KEPT_MILLIS = 24 * 3600 * 1000

call_with(request.groups, 'SADD', AFFECTED)
return redis.call('PEXPIRE', AFFECTED, KEPT_MILLIS)
