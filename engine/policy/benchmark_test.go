package policy

import (
	"fmt"
	"testing"
)

func BenchmarkCatalog_Lookups(b *testing.B) {
	c := NewCatalog()
	apply(b, c, definition("p", "x"))
	apply(b, c, &Change{Verb: Assign, Key: []byte("api:"), Prefix: true, Policy: Policy{Name: "p"}})
	apply(b, c, &Change{Verb: Ban, Key: []byte("banned")})
	var keys [][]byte
	for i := range BatchKeys {
		keys = append(keys, fmt.Append(nil, "api:", i))
		if i%2 == 0 {
			apply(b, c, assigning(string(keys[i]), "p"))
		}
	}
	b.Run("PlainPolicies", func(b *testing.B) {
		policies := make([]*Policy, len(keys))
		for b.Loop() {
			c.PlainPolicies(keys, start, policies, nil)
		}
	})
	b.Run("Plan", func(b *testing.B) {
		var plan Plan
		for b.Loop() {
			for _, key := range keys {
				c.Plan(key, start, &plan)
			}
		}
	})
	b.Run("Ban", func(b *testing.B) {
		for b.Loop() {
			for _, key := range keys {
				c.Ban(key, start)
			}
		}
	})
}
