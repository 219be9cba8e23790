//go:build linux

package main

import (
	"crypto/sha1"
	"fmt"
)

// Redis's side of each row. The scripts take their time from the server and reply with
// limitkv's five integers. They are written for speed: the client works out what it can,
// nothing is validated, and pieces are joined as text, since a Lua function would be built
// anew on each call. Redis truncates the numbers in a reply, which saves rounding them.

var scripts = []string{gcraLua, peekLua, leakyLua, idLua, settleLua, multiLua, fixedLua, slidingLua, logLua, acquireLua}

func sha(script string) string { return fmt.Sprintf("%x", sha1.Sum([]byte(script))) }

const clockLua = `
local call = redis.call
local time = call('TIME')
local now = time[1] * 1000000 + time[2]
`

// bucketLua goes on only if the call passes. The key holds the time when the bucket is full.
// ARGV: burst, microseconds per token, cost.
const bucketLua = clockLua + `
local burst, step = ARGV[1] + 0, ARGV[2] + 0
local need = step * ARGV[3]
local debt = (call('GET', KEYS[1]) or 0) - now
if debt < 0 then debt = 0 end
local room = step * burst - debt
if room < need then return {0, burst, room / step, (need - room + 999) / 1000, (debt + 999) / 1000} end
`

const chargeLua = `
local reset = debt + need + 999
reset = (reset - reset % 1000) / 1000
call('SET', KEYS[1], now + debt + need, 'PX', reset)
`

const (
	gcraLua  = bucketLua + chargeLua + `return {1, burst, (room - need) / step, 0, reset}`
	leakyLua = bucketLua + chargeLua + `return {1, burst, (room - need) / step, (debt + 999) / 1000, reset}`
	peekLua  = bucketLua + `return {1, burst, room / step, 0, (debt + 999) / 1000}`
)

// idLua keeps the reply and the cost in KEYS[2], for ARGV[4] milliseconds.
const idLua = `
local seen = redis.call('GET', KEYS[2])
if seen then
	local _, burst, remaining, reset = struct.unpack('dddd', seen)
	return {1, burst, remaining, 0, reset}
end
` + bucketLua + chargeLua + `
local remaining = (room - need) / step
call('SET', KEYS[2], struct.pack('dddd', ARGV[3], burst, remaining, reset), 'PX', ARGV[4])
return {1, burst, remaining, 0, reset}
`

// settleLua marks a settled ID with a cost of -1. ARGV: microseconds per token, actual cost.
const settleLua = clockLua + `
local seen = call('GET', KEYS[2])
if not seen then return redis.error_reply('ERR unknown ID') end
local cost = struct.unpack('d', seen)
if cost < 0 then return 0 end
call('SETRANGE', KEYS[2], '0', struct.pack('d', -1))
local debt = (call('GET', KEYS[1]) or 0) - now
if debt < 0 then debt = 0 end
local need = (ARGV[2] - cost) * ARGV[1]
if debt + need <= 0 then
	call('DEL', KEYS[1])
	return 1
end
` + chargeLua + `return 1`

// multiLua takes bucketLua's three arguments for each key.
const multiLua = clockLua + `
local full, debts, needs = call('MGET', unpack(KEYS)), {}, {}
local all = {1, 0, math.huge, 0, 0}
local reply = {all}
for i = 1, #KEYS do
	local burst, step = ARGV[3*i - 2] + 0, ARGV[3*i - 1] + 0
	local debt, need = (full[i] or 0) - now, step * ARGV[3*i]
	if debt < 0 then debt = 0 end
	local room = step * burst - debt
	local part = {1, burst, room / step, 0, (debt + 999) / 1000}
	if room < need then
		part[1], part[4] = 0, (need - room + 999) / 1000
		all[1], all[4] = 0, math.max(all[4], part[4])
	end
	reply[i + 1], debts[i], needs[i] = part, debt, need
end
for i = 1, #KEYS do
	local part = reply[i + 1]
	if all[1] == 1 then
		local reset = debts[i] + needs[i] + 999
		part[3], part[5] = part[3] - ARGV[3*i], (reset - reset % 1000) / 1000
		call('SET', KEYS[i], now + debts[i] + needs[i], 'PX', part[5])
	end
	if part[3] < all[3] then all[2], all[3], all[5] = part[2], part[3], part[5] end
end
return reply
`

// windowLua starts the window algorithms. ARGV: limit, window in microseconds, cost.
const windowLua = clockLua + `
local limit, window = ARGV[1] + 0, ARGV[2] + 0
`

const fixedLua = windowLua + `
local ends = now - now % window + window
local counted = call('INCREX', KEYS[1], 'BYINT', ARGV[3], 'UBOUND', ARGV[1], 'PXAT', ends / 1000, 'ENX')
local reset = (ends - now + 999) / 1000
if counted[2] == 0 then return {0, limit, limit - counted[1], reset, reset} end
return {1, limit, limit - counted[1], 0, reset}
`

// slidingLua keeps both counts in one string, so that a call is one read and one write.
const slidingLua = windowLua + `
local cost, left = ARGV[3] + 0, window - now % window
local ends, previous, current = now + left, 0, 0
local state = call('GET', KEYS[1])
if state then
	local ended, before, last = struct.unpack('dII', state)
	if ended == ends then previous, current = before, last elseif ended == ends - window then previous = last end
end
local weighed = previous * left / window
local remaining = limit - current - (weighed - weighed % 1)
local allowed, wait = 0, 0
if cost <= remaining then
	allowed, current, remaining = 1, current + cost, remaining - cost
	call('SET', KEYS[1], struct.pack('dII', ends, previous, current), 'PXAT', (ends + window) / 1000)
elseif current + cost <= limit then
	wait = left - (limit - current - cost + 1) * window / previous + 1000
else
	wait = left + window - (limit - cost + 1) * window / current + 1000
end
local reset = current > 0 and left + window - window / current or left - window / previous
return {allowed, limit, remaining, wait / 1000, reset / 1000 + 1}
`

// logLua knows only a cost of 1. The time is both score and member, which is the smallest
// entry that a sorted set can hold.
const logLua = windowLua + `
call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - window)
local used = call('ZCARD', KEYS[1])
if used >= limit then
	local oldest, newest = call('ZRANGE', KEYS[1], '0', '0')[1], call('ZRANGE', KEYS[1], '-1', '-1')[1]
	return {0, limit, 0, (oldest + window - now + 999) / 1000, (newest + window - now + 999) / 1000}
end
call('ZADD', KEYS[1], now, now)
call('PEXPIRE', KEYS[1], window / 1000)
return {1, limit, limit - used - 1, 0, window / 1000}
`

// acquireLua scores leases by their end, and takes all of a pool's to be equally long.
// ARGV: limit, milliseconds to live, id.
const acquireLua = clockLua + `
local limit, ttl = ARGV[1] + 0, ARGV[2] + 0
call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
local used = call('ZCARD', KEYS[1])
if used >= limit and not call('ZSCORE', KEYS[1], ARGV[3]) then
	local first, last = call('ZRANGE', KEYS[1], '0', '0', 'WITHSCORES')[2], call('ZRANGE', KEYS[1], '-1', '-1', 'WITHSCORES')[2]
	return {0, limit, 0, (first - now + 999) / 1000, (last - now + 999) / 1000}
end
used = used + call('ZADD', KEYS[1], now + ttl * 1000, ARGV[3])
call('PEXPIRE', KEYS[1], ARGV[2])
return {1, limit, limit - used, 0, ttl}
`
