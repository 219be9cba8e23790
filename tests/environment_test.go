package tests

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEnvironment_UnknownVariableIsReported(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	s.Env = []string{
		"LIMITKV_PASWORD=s3cret", "LIMITKV_MAXMEMORY=1GB", "LIMITKV_LOG_FORMAT=json", "LIMITKV_UPSTREAM_PASSWORD=",
		"LIMITKV_SERVICE_HOST=10.0.0.1", "LIMITKV_SERVICE_PORT_REDIS=6379", "LIMITKV_PORT=tcp://10.0.0.1:6379",
		"LIMITKV_PORT_6379_TCP_ADDR=10.0.0.1", "LIMITKV_SECOND_PORT_6379_TCP=tcp://10.0.0.2:6379",
	}
	start(t, s)
	require.Contains(t, s.Log(), `"name":"LIMITKV_PASWORD","nearest_valid_name":"LIMITKV_PASSWORD"`)
	require.Contains(t, s.Log(), `"name":"LIMITKV_MAXMEMORY","nearest_valid_name":"LIMITKV_MAX_MEMORY"`)
	require.Equal(t, 2, strings.Count(s.Log(), "unknown environment variable"), s.Log())
	require.NotContains(t, s.Log(), "s3cret")
}

func TestBackup_StandardOutput(t *testing.T) {
	t.Parallel()
	source, restored := startServer(t), newServer(t)
	plant(t, source, "stdout")
	command := exec.CommandContext(t.Context(), binary, "backup", "-", "--addr", source.Addr)
	command.Dir = t.TempDir()
	backup, err := command.Output()
	require.NoError(t, err)
	files, err := os.ReadDir(command.Dir)
	require.NoError(t, err)
	require.Empty(t, files)
	restore(t, tempFile(t, string(backup)), restored)
	start(t, restored)
	verify(t, restored, "stdout")
}
