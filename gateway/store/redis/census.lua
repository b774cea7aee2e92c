-- Over the indexes in KEYS: the time, the entries, those that are due, and the earliest due time (0 if none).
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local open, due, oldest = 0, 0, 0
for _, index in ipairs(KEYS) do
  local size = redis.call('ZCARD', index)
  local count = size > 0 and redis.call('ZCOUNT', index, '-inf', now) or 0
  open, due = open + size, due + count
  if count > 0 then
    local first = tonumber(redis.call('ZRANGEBYSCORE', index, '-inf', now, 'WITHSCORES', 'LIMIT', 0, 1)[2])
    if oldest == 0 or first < oldest then oldest = first end
  end
end
return {now, open, due, oldest}
