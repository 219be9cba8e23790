package httplimit

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/limitkv/limitkv/engine/limiter"
)

func TestAppendHeaderKey(t *testing.T) {
	assert.Equal(t, limiter.MaxKeyBytes, MaxKeyBytes)
	formatHash := func(value string) string { return fmt.Sprintf("%%#%x", sha256.Sum256([]byte(value))) }
	longest := strings.Repeat("x", MaxKeyBytes-len("api:"))
	colons := strings.Repeat(":", MaxKeyBytes/3)
	for _, c := range []struct{ name, value, expected string }{
		{"X-Api-Key", "org:7", "org%3A7"},
		{"X-Api-Key", "bearer  x", "bearer  x"},
		{"X-Api-Key", longest, longest},
		{"X-Api-Key", longest + "x", formatHash(longest + "x")},
		{"X-Api-Key", colons, formatHash(colons)},
		{"X-Api-Key", formatHash(colons), "%25" + formatHash(colons)[1:]},
		{"Authorization", "Bearer aB", "Bearer aB"},
		{"authorization", "bEARER \t aB", "Bearer aB"},
		{"Authorization", "bearer " + longest, formatHash("Bearer " + longest)},
		{"Authorization", "dpop aB", "DPoP aB"},
		{"Authorization", "TOKEN aB", "Token aB"},
		{"Authorization", "Acme-API-Key aB", "Acme-API-Key aB"},
		{"Authorization", "custom  aB", "custom aB"},
		{"Authorization", "bareToken", "bareToken"},
		{"Authorization", "a=b C", "a=b C"},
		{"Authorization", " aB", " aB"},
	} {
		assert.Equal(t, "api:"+c.expected, string(AppendHeaderKey([]byte("api:"), c.name, c.value)), c.value)
	}
}
