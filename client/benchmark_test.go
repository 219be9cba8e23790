package client_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/client"
	"github.com/limitkv/limitkv/tests/testbed"
)

const plenty = 1_000_000_000

// BenchmarkDo is what the others add to: go-redis alone, with no ID.
func BenchmarkDo(b *testing.B) {
	rdb, key := redis.NewClient(&redis.Options{Addr: addr}), newKey()
	defer rdb.Close()
	b.ReportAllocs()
	for b.Loop() {
		_, err := rdb.Do(context.Background(), "RL.CHECK", key, "token", plenty, "1s").Int64Slice()
		require.NoError(b, err)
	}
}

func BenchmarkCheck(b *testing.B) {
	lk, charge := direct(b), client.Token(plenty, time.Second).For(newKey())
	b.ReportAllocs()
	for b.Loop() {
		_, err := lk.Check(context.Background(), charge)
		require.NoError(b, err)
	}
}

func BenchmarkMiddleware(b *testing.B) {
	for name, limits := range map[string][]client.Limit{
		"one limit":  {client.Token(plenty, time.Second)},
		"two limits": {client.Token(plenty, time.Second), client.Fixed(plenty, time.Hour)},
	} {
		b.Run(name, func(b *testing.B) {
			limited, err := direct(b).Middleware(client.MiddlewareOptions{Limits: limits, WhenUnavailable: client.FailClosed, Timeout: testbed.Patience})
			require.NoError(b, err)
			handler := limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
			b.ReportAllocs()
			for b.Loop() {
				clear(w.Header())
				handler.ServeHTTP(w, r)
			}
			require.Equal(b, http.StatusOK, w.Code)
		})
	}
}

// BenchmarkShared is for profiles of many callers. tests/bench has the figures.
func BenchmarkShared(b *testing.B) {
	lk, limit := direct(b), client.Token(plenty, time.Second)
	limited, err := lk.Middleware(client.MiddlewareOptions{Limits: []client.Limit{limit}, WhenUnavailable: client.FailClosed, Timeout: testbed.Patience})
	require.NoError(b, err)
	handler, r := limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})), httptest.NewRequest(http.MethodGet, "/", nil)
	for name, call := range map[string]func(w http.ResponseWriter){
		"Check": func(http.ResponseWriter) {
			if _, err := lk.Check(context.Background(), limit.For("shared")); err != nil {
				b.Error(err)
			}
		},
		"middleware": func(w http.ResponseWriter) { handler.ServeHTTP(w, r) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetParallelism(500 / runtime.GOMAXPROCS(0))
			b.ReportAllocs()
			b.RunParallel(func(pb *testing.PB) {
				for w := httptest.NewRecorder(); pb.Next(); clear(w.Header()) {
					call(w)
				}
			})
		})
	}
}
