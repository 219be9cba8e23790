package tests

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

func get(t *testing.T, web testbed.Web, path string) (status int, body string) {
	t.Helper()
	status, body, err := web.Get(path)
	require.NoError(t, err)
	return status, body
}

func awaitStatus(t *testing.T, web testbed.Web, path string, want int) {
	t.Helper()
	eventually(t, func() error {
		status, _ := get(t, web, path)
		return unless(status == want, fmt.Sprint(path, " ", status))
	})
}

// metric returns one series of /metrics, named with its labels and without "limitkv_".
func metric(t *testing.T, web testbed.Web, series string) int64 {
	t.Helper()
	_, page := get(t, web, "/metrics")
	value, err := testbed.Metric(page, "limitkv_"+series)
	require.NoError(t, err)
	return int64(value)
}

func awaitMetric(t *testing.T, web testbed.Web, series string, want int64) {
	t.Helper()
	eventually(t, func() error {
		got := metric(t, web, series)
		return unless(got == want, fmt.Sprint(series, " ", got))
	})
}
