-- The commands of the other scripts that this user may not run on the key in ARGV. Redis 6 cannot tell.
local key, denied = ARGV[1], {}
local calls = {
  {'TIME'}, {'GET', key}, {'SET', key, ''}, {'HMGET', key, ''}, {'HSET', key, '', ''}, {'HINCRBY', key, '', '1'},
  {'ZADD', key, '0', ''}, {'ZREM', key, ''}, {'ZSCORE', key, ''}, {'ZCARD', key}, {'ZCOUNT', key, '0', '0'},
  {'ZRANGEBYSCORE', key, '0', '0'},
}
for _, call in ipairs(calls) do
  if redis.acl_check_cmd and not redis.acl_check_cmd(unpack(call)) then denied[#denied + 1] = call[1] end
end
return denied
