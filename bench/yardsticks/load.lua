-- wrk -t1 -s load.lua URL -- first|replay|pass KEY_PREFIX REPLAYED_KEYS BODY
-- The last line of output is JSON: answers by status, and socket errors.
local n, mode, prefix, keys, body = 0
local thread
statuses = {}

function setup(only) thread = only end

function init(args) mode, prefix, keys, body = args[1], args[2], tonumber(args[3]), args[4] end

function request()
  n = n + 1
  local headers = {["Authorization"] = "Bearer sk_test_abcdefghijklmnop", ["User-Agent"] = "bench/1", ["Accept"] = "*/*"}
  if mode == "pass" then return wrk.format("GET", "/catalog", headers) end
  headers["Content-Type"] = "application/json"
  headers["Idempotency-Key"] = prefix .. "-" .. (mode == "first" and n or n % keys)
  return wrk.format("POST", "/refunds", headers, body)
end

function response(status) statuses[status] = (statuses[status] or 0) + 1 end

function done(summary)
  local counts, errors = {}, summary.errors
  for status, count in pairs(thread:get("statuses")) do table.insert(counts, ('"%d": %d'):format(status, count)) end
  print(('{"statuses": {%s}, "errors": %d, "seconds": %f}'):format(
    table.concat(counts, ", "), errors.connect + errors.read + errors.write + errors.timeout, summary.duration / 1e6))
end
