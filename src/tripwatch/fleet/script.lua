-- Every decision that a fleet makes together: atomic, and by one clock. Times are milliseconds.
-- KEYS[1] is the namespace's `circuits` hash and ARGV[1] a request in JSON.
-- The reply is {revision, now, 1 if the sender must introduce itself again, circuits or nothing}.
-- An operator's override is stored under the key `order`.

local ALIVE = 5000      -- a process without a heartbeat is gone after this
local RECENT = 60000    -- how long calls, and an outage that nobody reports on, are remembered
local VOTE = 30000      -- how long a failure is evidence
local LEASE = 1000      -- how far a probe in flight puts off the other turns
local LINE = 15         -- the longest line of probers
local LARGEST = 32768   -- the longest record, in bytes

local circuits = KEYS[1]
local prefix = string.sub(circuits, 1, -#'circuits' - 1)
local request = cjson.decode(ARGV[1])
local sender = request.process
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Reading and writing. Whatever is not in this format is dropped.

local function call(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if not string.find(reply.err, 'WRONGTYPE') then error(reply) end
  redis.call('DEL', key)
  return redis.call(command, key, ...)
end

local function is_whole(value)
  return type(value) == 'number' and value >= 0 and value < 1e14 and value % 1 == 0
end

local function is_current(part, texts, numbers)
  if type(part) ~= 'table' or not is_whole(part.expires) or part.expires <= now then return false end
  for _, field in ipairs(texts) do if type(part[field]) ~= 'string' then return false end end
  for _, field in ipairs(numbers) do if not is_whole(part[field]) then return false end end
  return true
end

local function is_line(line)
  if type(line) ~= 'table' or #line == 0 or #line > LINE then return false end
  for _, process in ipairs(line) do if type(process) ~= 'string' then return false end end
  return true
end

local function parse(text)
  if not text or #text > LARGEST then return nil end
  local ok, record = pcall(cjson.decode, text)
  if not ok or type(record) ~= 'table' then return nil end
  local outage, order = record.outage, record.order
  if not is_current(order, {'id', 'action', 'reason', 'by'}, {'at'}) then order = nil end
  if not (is_current(outage, {'id', 'reason', 'trace', 'host'},
                     {'at', 'wait', 'busy', 'turn', 'rounds'})
      and is_line(outage.line) and type(outage.over) == 'boolean') then
    outage = nil
  end
  if order or outage then return {order = order, outage = outage} end
end

local revision = tonumber(call('HGET', circuits, ''))
if not is_whole(revision) then revision = 0 end

local function save(name, record)
  local previous = revision
  -- Taken from the clock, so that it does not repeat after Redis is emptied.
  revision = math.max(previous + 1, now)
  call('HSET', circuits, '', string.format('%.0f', revision), name, cjson.encode(record))
  local life = math.max(record.outage and record.outage.expires or 0,
                        record.order and record.order.expires or 0) - now
  if redis.call('PTTL', circuits) < life then
    redis.call('PEXPIRE', circuits, string.format('%.0f', life))
  end
  redis.call('PUBLISH', request.channel, cjson.encode({
    previous = previous, revision = revision, now = now, name = name, record = record}))
end

-- A sorted set whose members expire one by one.
local function count(set)
  call('ZREMRANGEBYSCORE', prefix .. set, '-inf', now)
  -- No member lives longer, so these are garbage, or from before the clock was set back.
  redis.call('ZREMRANGEBYSCORE', prefix .. set, now + 2 * RECENT, '+inf')
  return redis.call('ZCARD', prefix .. set)
end

local function add_member(set, member, life)
  -- Only a new member makes the set grow, so that is the time to clear out the old.
  if call('ZADD', prefix .. set, now + life, member) == 1 then count(set) end
  redis.call('PEXPIRE', prefix .. set, life)
end

local function host_of(process)
  return string.match(process, '^(.*)/') or process
end

local function place_of(process, line)
  for place, other in ipairs(line) do if other == process then return place end end
end

-- The quorum

local function quorum_for(name)
  local quorum = request.quorum
  local hosts_needed = math.max(
    math.min(quorum.hosts, count('hosts:' .. name)),
    math.ceil(quorum.share * count('callers:' .. name) - 1e-9))
  if count('votes:' .. name) < math.max(quorum.processes, hosts_needed) then return nil end
  local voters, hosts, seen = {}, 0, {}
  for _, voter in ipairs(redis.call('ZRANGE', prefix .. 'votes:' .. name, 0, -1)) do
    -- The dead do not count, or one process that crashes and restarts would be a quorum.
    if redis.call('EXISTS', prefix .. 'process:' .. voter) == 1 then
      voters[#voters + 1] = voter
      if not seen[host_of(voter)] then seen[host_of(voter)], hosts = true, hosts + 1 end
    end
  end
  if #voters >= quorum.processes and hosts >= hosts_needed then return voters, hosts end
end

-- Taking turns

local function pass_the_turn(name, record, failure)
  local outage, line = record.outage, {}
  -- Those ahead of the sender let their turn go by. They line up again if they have calls.
  for place = (place_of(sender, outage.line) or #outage.line) + 1, #outage.line do
    line[#line + 1] = outage.line[place]
  end
  -- A long line leaves the place to a process that is not in it yet.
  if #line < LINE / 2 then line[#line + 1] = sender end
  for place, process in ipairs(line) do
    if host_of(process) ~= host_of(sender) then
      table.insert(line, 1, table.remove(line, place))
      break
    end
  end
  outage.line, outage.turn, outage.rounds = line, outage.turn + 1, failure.rounds
  outage.at, outage.wait, outage.busy = now, failure.wait, 0
  outage.expires = now + failure.wait + RECENT
  save(name, record)
end

local function vote(name, record, failure)
  add_member('votes:' .. name, sender, VOTE)
  local voters, hosts = quorum_for(name)
  if not voters then return end
  -- The only host so far may be the unhealthy one. Its outage binds no other, and its votes wait for theirs.
  local host = hosts == 1 and request.quorum.hosts > 1 and host_of(sender) or ''
  if host == '' then redis.call('DEL', prefix .. 'votes:' .. name) end
  local line = {sender}
  for _, voter in ipairs(voters) do
    if voter ~= sender and #line < LINE then line[#line + 1] = voter end
  end
  record.outage = {id = string.format('%.0f', math.max(revision + 1, now)), turn = 0, line = line,
                   reason = failure.reason, trace = failure.trace, host = host, over = false}
  pass_the_turn(name, record, failure)
end

-- What a process or an operator says of one circuit

local function store_override(name, record, report)
  local old, at, expires = record.order, now - report.age, now + report.life
  local is_new = report.kind == 'order'
  if not is_new and old and (old.id == report.id or old.at >= at) then return end
  -- A reset outlasts what it ends, so that a process which was cut off cannot bring that back.
  if report.action == 'reset' and old then expires = math.max(expires, old.expires) end
  if is_new or report.action ~= 'reset' then
    record.outage = nil
    redis.call('DEL', prefix .. 'votes:' .. name)
  end
  record.order = {id = report.id, action = report.action, reason = report.reason, by = report.by,
                  at = at, expires = expires}
  save(name, record)
end

local function handle(report)
  local name, kind = report.name, report.kind
  local record = parse(call('HGET', circuits, name)) or {}
  local order, outage = record.order, record.outage
  if kind == 'order' or kind == 'restore' then
    store_override(name, record, report)
  elseif order and order.action ~= 'reset' then
    return
  elseif not outage or outage.over or (outage.host ~= '' and outage.host ~= host_of(sender)) then
    if kind == 'failed' then vote(name, record, report) end
    if kind == 'closed' then call('ZREM', prefix .. 'votes:' .. name, sender) end
  elseif kind == 'failed' then
    if outage.host ~= '' then add_member('votes:' .. name, sender, VOTE) end
    local has_turn = report.outage == outage.id and report.turn == outage.turn
    if has_turn or now >= outage.at + outage.wait then
      if not has_turn then report.rounds = math.max(report.rounds, outage.rounds) end
      pass_the_turn(name, record, report)
    end
  elseif report.outage ~= outage.id then
    return
  elseif kind == 'closed' and report.recovered then
    outage.over, outage.expires = true, now + RECENT
    if outage.host ~= '' then redis.call('DEL', prefix .. 'votes:' .. name) end
    save(name, record)
  elseif kind == 'probing' and report.turn == outage.turn then
    outage.busy, outage.expires = now + LEASE, math.max(outage.expires, now + RECENT)
    save(name, record)
  elseif kind == 'waiting' and #outage.line < LINE and not place_of(sender, outage.line) then
    outage.line[#outage.line + 1] = sender
    save(name, record)
  end
end

-- The request

local is_forgotten = false
if sender then
  local entry = prefix .. 'process:' .. sender
  if request.leaving then
    redis.call('DEL', entry)
    call('ZREM', prefix .. 'processes', sender)
    return {revision, now, 0}
  end
  if request.introduction then
    redis.call('DEL', entry)
    call('HSET', entry, '', 'alive')
  end
  is_forgotten = call('HGET', entry, '') ~= 'alive'
  if not is_forgotten then
    redis.call('PEXPIRE', entry, ALIVE)
    add_member('processes', sender, ALIVE)
    for name, state in pairs(request.states) do
      if state then redis.call('HSET', entry, name, state) else redis.call('HDEL', entry, name) end
    end
    for name, has_calls in pairs(request.present) do
      add_member('hosts:' .. name, host_of(sender), RECENT)
      if has_calls then add_member('callers:' .. name, host_of(sender), RECENT) end
    end
  end
end

if not is_forgotten then
  for _, report in ipairs(request.reports) do handle(report) end
end

local reply = {revision, now, is_forgotten and 1 or 0}
-- A sender that is merely behind has the changes on their way, through the channel.
if not request.revision or request.revision > revision then
  local fields, records = call('HGETALL', circuits), {}
  for i = 1, #fields, 2 do
    if parse(fields[i + 1]) then
      records[#records + 1] = fields[i]
      records[#records + 1] = fields[i + 1]
    elseif fields[i] ~= '' or revision == 0 then
      redis.call('HDEL', circuits, fields[i])
    end
  end
  reply[4] = records
end
return reply
