-- Reads and swaps a batch of records. A value is: version (8 bytes), time of the write (6 bytes), opaque data.
--
-- KEYS: the marker, then a record and its index for each operation.
-- ARGV: the terms; then for each operation its header and its data. Terms and headers are packed, as link.py has it.
-- Terms: claims known, quarantine; replicas that will be waited for (-1 if configured), replicas known, whether to
--        lower the marker to that; barred, reply budget.
-- Header: kind, milliseconds, new version, and the expected version unless the record must be absent.
-- Kinds: 0 reads. Otherwise 1, plus 1 if the record is indexed, plus 2 if it is a claim.
-- Reply: now, claims counted, closed until, replicas needed; then for each operation its value, {error}, or one of these:
local ABSENT, SWAPPED, ASK_AGAIN, BARRED = 0, 1, 2, 3

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stamp = struct.pack('>I6', now)
local known, quarantine, acks, known_replicas, lower, unfit, room = struct.unpack('>ddhhbbd', ARGV[1])

-- The marker counts calls that wrote claims. If it is behind what a gateway was told, acknowledged claims are gone.
local marker = redis.call('HMGET', KEYS[1], 'claims', 'closed_until', 'replicas')
local claims, closed_until, replicas = tonumber(marker[1]) or 0, tonumber(marker[2]) or 0, tonumber(marker[3]) or 0
if claims < known then
  claims, closed_until = known, now + quarantine
  redis.pcall('HSET', KEYS[1], 'claims', claims, 'closed_until', closed_until)
elseif known == 0 and claims == 0 and redis.pcall('HSET', KEYS[1], 'claims', 1) == 1 then
  claims = 1
end
local behind = acks >= 0 and acks < replicas
if known_replicas > replicas or (lower == 1 and known_replicas < replicas) then
  -- Even a full Redis must take this. ZREM lets it, and so the claims of this call must wait for the next.
  redis.pcall('ZREM', KEYS[3], '')
  if type(redis.pcall('HSET', KEYS[1], 'replicas', known_replicas)) == 'number' then
    replicas, behind = known_replicas, true
  end
end
-- A gateway that has yet to learn of the replicas would not wait for them.
local barred = unfit == 1 or now < closed_until or behind

local function failed(reply)
  return type(reply) == 'table' and reply.err
end

local function write(key, index, kind, milliseconds, value, existed)
  local id = string.sub(key, -32)
  -- A full Redis refuses a script's first write only if it adds data. So a claim starts with SET, and the rest with ZREM.
  local reply = kind < 3 and redis.pcall('ZREM', index, id)
  if failed(reply) then return {reply.err} end
  if kind % 2 == 0 then
    reply = redis.pcall('SET', key, value)
    if not failed(reply) then redis.call('ZADD', index, now + milliseconds, id) end
  else
    reply = redis.pcall('SET', key, value, 'PX', milliseconds)
    if kind == 3 and existed and not failed(reply) then redis.call('ZREM', index, id) end
  end
  return failed(reply) and {reply.err} or SWAPPED
end

local replies, claimed = {now, claims, closed_until, replicas}, false

local function run(number, kind)
  local key, index, header = KEYS[2 * number], KEYS[2 * number + 1], ARGV[2 * number]
  if room < 0 then return ASK_AGAIN end
  local value = redis.pcall('GET', key)
  if failed(value) then
    if not string.find(value.err, 'WRONGTYPE') then return {value.err} end
    value = ''  -- something is there, and it is no record
  end
  local version = value and string.sub(value, 1, 8) or ''
  if value == '' then version = '?' end
  -- A resent swap writes again, because WAIT only covers what this connection wrote.
  local new_version = string.sub(header, 10, 17)
  if kind > 0 and (version == string.sub(header, 18) or version == new_version) then
    if kind > 2 and barred then return BARRED end
    local milliseconds = struct.unpack('>d', header, 2)
    local reply = write(key, index, kind, milliseconds, new_version .. stamp .. ARGV[2 * number + 1], value)
    claimed = claimed or (kind > 2 and reply == SWAPPED)
    return reply
  end
  if value then
    room = room - #value
    return value
  end
  if kind == 0 and redis.call('ZSCORE', index, string.sub(key, -32)) then
    redis.pcall('ZREM', index, string.sub(key, -32))  -- somebody deleted an open record by hand
  end
  return ABSENT
end

-- Claims go first, while a full Redis can still refuse them.
for pass = 1, 2 do
  for number = 1, (#KEYS - 1) / 2 do
    local kind = string.byte(ARGV[2 * number])
    if (kind > 2) == (pass == 1) then replies[4 + number] = run(number, kind) end
  end
end
if claimed then replies[2] = redis.call('HINCRBY', KEYS[1], 'claims', 1) end
return replies
