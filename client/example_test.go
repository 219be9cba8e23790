package client_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/limitkv/limitkv/client"
)

func Example() {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()
	lk := client.New(rdb)

	logins := client.Log(2, time.Minute).WithBlock(15 * time.Minute)
	for range 3 {
		result, err := lk.Check(context.Background(), logins.For("login:ada"))
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(result.Allowed, result.Remaining, result.Wait)
	}
	// Output:
	// true 1 0s
	// true 0 0s
	// false 0 15m0s
}

func ExampleClient_CheckAll() {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()

	results, err := client.New(rdb).CheckAll(context.Background(),
		client.Token(10, time.Second).For("{acme}:user:7"),
		client.Calendar(5000, client.Month, "Europe/Paris").For("{acme}:plan").WithCost(20))
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(results.Allowed, results.Each[0].Remaining, results.Each[1].Remaining)
	// Output: true 9 4980
}

func ExampleClient_Reserve() {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()
	ctx, lk := context.Background(), client.New(rdb)

	tokens := client.Log(100_000, time.Hour).For("llm:acme")
	reservation, err := lk.Reserve(ctx, tokens.WithCost(4000), 10*time.Minute)
	if err != nil || !reservation.Allowed {
		log.Panic("not now: ", err)
	}
	// The model turns out to use 1,250 tokens.
	if err := reservation.Settle(ctx, 1250); err != nil {
		log.Panic(err)
	}
	after, err := lk.Peek(ctx, tokens)
	fmt.Println(reservation.Remaining, after.Remaining, err)
	// Output: 96000 98750 <nil>
}

func ExampleClient_Acquire() {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()
	ctx, lk := context.Background(), client.New(rdb)

	lease := client.NewLease("exports", 4, time.Minute)
	result, err := lk.Acquire(ctx, lease)
	if err != nil || !result.Allowed {
		log.Panic("not now: ", err)
	}
	fmt.Println(result.Remaining, "places left")
	fmt.Println(lk.Release(ctx, lease))
	// Output:
	// 3 places left
	// true <nil>
}

func ExampleClient_Wait() {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()
	lk := client.New(rdb)

	// Calls leave 10ms apart, however many processes make them.
	pace := client.Leaky(100, time.Second).For("partner-api")
	for page := range 3 {
		if err := lk.Wait(context.Background(), pace); err != nil {
			log.Panic(err)
		}
		fmt.Println("fetching page", page)
	}
	// Output:
	// fetching page 0
	// fetching page 1
	// fetching page 2
}

func ExampleClient_Middleware() {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	defer rdb.Close()

	limited, err := client.New(rdb).Middleware(client.MiddlewareOptions{
		Key:             client.ForwardedAddress("X-Forwarded-For", netip.MustParsePrefix("10.0.0.0/8")),
		Prefix:          "site:",
		Limits:          []client.Limit{client.Token(2, time.Hour), client.Sliding(20, 24*time.Hour)},
		WhenUnavailable: client.FailOpen,
		Timeout:         5 * time.Second,
	})
	if err != nil {
		log.Panic(err)
	}
	handler := limited(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") }))

	for range 3 {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Print(w.Code, " ", w.Header().Get("X-RateLimit-Remaining"), " ", w.Body)
	}
	// Output:
	// 200 1 hello
	// 200 0 hello
	// 429 0 Too Many Requests
}
