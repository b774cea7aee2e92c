-- Reads and swaps a batch of records. A value is: version (8 bytes), time of the write (6 bytes), opaque data.
-- Arguments and results are packed, as swapping.py has it: each one costs Redis about as much as a command does.
--
-- KEYS: the marker, then a record and its index for each operation. Claims go first, while a full Redis can refuse.
-- ARGV: the terms; then for each operation its header and its data.
-- Terms: claims known, reply budget, quarantine; replicas that will be waited for (-1 if configured), replicas known;
--        whether to lower the marker to that; whether claims are barred.
-- Header: whether the record is indexed; whether it is a claim; milliseconds; the new version (none to read); and the
--         expected version (none if the record must be absent). Each version is a length and 8 bytes.
-- Reply: now, claims counted, closed until, replicas needed, and one of these results for each operation.
--        If any is FOUND or FAILED, the reply is a list: that string, and then the value or the error of each such one.
local ABSENT, SWAPPED, FOUND, FAILED, ASK_AGAIN, BARRED = 'a', 's', 'v', 'e', 'r', 'b'
local call, try, format, sub, unpack = redis.call, redis.pcall, string.format, string.sub, struct.unpack

local clock = call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
now = now - now % 1
local stamp = struct.pack('>I6', now)
local known, room, quarantine, acks, known_replicas, lower, unfit = unpack('<i8i8i8hhbb', ARGV[1])

-- The marker counts calls that wrote claims. If it is behind what a gateway was told, acknowledged claims are gone.
local marker = call('HMGET', KEYS[1], 'claims', 'closed_until', 'replicas')
local claims, closed_until, replicas = tonumber(marker[1]) or 0, tonumber(marker[2]) or 0, tonumber(marker[3]) or 0
if claims < known then
  claims, closed_until = known, now + quarantine
  try('HSET', KEYS[1], 'claims', claims, 'closed_until', closed_until)
elseif known == 0 and claims == 0 and try('HSET', KEYS[1], 'claims', 1) == 1 then
  claims = 1
end
local behind = acks >= 0 and acks < replicas
if known_replicas > replicas or (lower == 1 and known_replicas < replicas) then
  -- Even a full Redis must take this. ZREM lets it, and so the claims of this call must wait for the next.
  try('ZREM', KEYS[3], '')
  if type(try('HSET', KEYS[1], 'replicas', known_replicas)) == 'number' then
    replicas, behind = known_replicas, true
  end
end
-- A gateway that has yet to learn of the replicas would not wait for them.
local barred = unfit == 1 or now < closed_until or behind

local results, values, claimed = '', nil, false
for at = 2, #KEYS, 2 do
  local key, index = KEYS[at], KEYS[at + 1]
  local indexed, claim, milliseconds, writes, new_version, length, expected = unpack('<bbi8bc8bc8', ARGV[at])
  if length < 8 then expected = sub(expected, 1, length) end
  local result, value = ABSENT, room >= 0 and try('GET', key)
  local failure = value and value.err  -- a string has no such field
  if failure and sub(failure, 1, 9) == 'WRONGTYPE' then value, failure = '', nil end  -- it is there, and is no record
  local version = not value and '' or (failure or value == '') and '?' or sub(value, 1, 8)

  if room < 0 then
    result = ASK_AGAIN
  -- A resent swap writes again, because WAIT only covers what this connection wrote.
  elseif failure or writes == 0 or (version ~= expected and version ~= new_version) then
    if value then
      result, room = FOUND, room - #value
    elseif writes == 0 and call('ZSCORE', index, sub(key, -32)) then
      try('ZREM', index, sub(key, -32))  -- somebody deleted an open record by hand
    end
  elseif claim == 1 and barred then
    result = BARRED
  else
    local id, written = sub(key, -32), new_version .. stamp .. ARGV[at + 1]
    -- A full Redis refuses a script's first write only if it adds data. So a claim starts with SET, the rest with ZREM.
    local removed = claim == 0 and try('ZREM', index, id)
    if type(removed) == 'table' then
      failure = removed.err
    elseif indexed == 1 then
      failure = try('SET', key, written).err
      if not failure then call('ZADD', index, format('%d', now + milliseconds), id) end
    else
      failure = try('SET', key, written, 'PX', format('%d', milliseconds)).err
      if claim == 1 and value and not failure then call('ZREM', index, id) end
    end
    result, claimed = SWAPPED, claimed or (claim == 1 and not failure)
  end

  if failure then result = FAILED end
  if failure or result == FOUND then
    values = values or {''}
    values[#values + 1] = failure or value
  end
  results = results .. result
end
if claimed then claims = call('HINCRBY', KEYS[1], 'claims', '1') end

results = struct.pack('<i8i8i8i8', now, claims, closed_until, replicas) .. results
if values then values[1] = results end
return values or results
