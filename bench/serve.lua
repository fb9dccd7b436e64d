-- For wrk: posts each line of a file in turn, and ends with the figures as JSON.
local requests, sent = {}, 0

function init(args)
  local headers = {Authorization = "Bearer " .. os.getenv("GRADWELL_TOKEN")}
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, headers, body)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  print(string.format('{"rate": %f, "p50": %f, "p99": %f, "errors": %d}', summary.requests * 1e6 / summary.duration,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3, errors))
end
