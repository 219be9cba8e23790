//go:build linux

package main

import (
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNumbersArePatchedIntoCalls(t *testing.T) {
	calls := []call{allowed("A user:{key} {id}"), allowed("B {=id} {=key}")}
	s := newTraffic(calls, 123456789011, fresh, &atomic.Uint64{}).stream()
	assert.Equal(t,
		"*3\r\n$1\r\nA\r\n$17\r\nuser:123456789012\r\n$12\r\n000000000001\r\n"+
			"*3\r\n$1\r\nB\r\n$12\r\n000000000001\r\n$12\r\n123456789012\r\n"+
			"*3\r\n$1\r\nA\r\n$17\r\nuser:123456789013\r\n$12\r\n000000000002\r\n",
		string(s.appendCall(s.appendCall(s.appendCall(nil)))))
}

func TestTheWarmUpReachesEveryKeyAcrossConnections(t *testing.T) {
	shared := newTraffic(nil, 4, inOrder, nil)
	a, b := shared.stream(), shared.stream()
	assert.ElementsMatch(t, []uint64{0, 1, 2, 3}, []uint64{a.pickKey(), b.pickKey(), b.pickKey(), a.pickKey()})
}

func TestDistinctKeysNeverCollide(t *testing.T) {
	s := newTraffic([]call{allowed("M {key} {key}").distinct()}, 2, uniform, nil).stream()
	for range 100 {
		words := strings.Fields(string(s.appendCall(nil)))
		assert.NotEqual(t, words[4], words[6])
	}
}
