//go:build clients

package deploy

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGoInstallFromAGitURL(t *testing.T) {
	const module, version = "github.com/limitkv/limitkv", "v0.1.0"
	home := t.TempDir()
	repository, config := filepath.Join(home, "limitkv.git"), filepath.Join(home, "gitconfig")
	require.NoError(t, os.WriteFile(config, []byte(`
[user]
	name = Test
	email = test@example.com
[url "file://`+repository+`"]
	insteadOf = https://`+module+`
`), 0o600))
	env := []string{"GIT_CONFIG_GLOBAL=" + config, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file"}

	// A release of the working tree, in a repository of its own.
	run(t, home, env, "git", "init", "--bare", repository)
	for _, args := range [][]string{{"add", "."}, {"commit", "-m", "Release"}, {"tag", version}} {
		run(t, root, env, "git", append([]string{"--git-dir", repository, "--work-tree", "."}, args...)...)
	}

	// The dependencies come from the usual module cache, which the made-up release must stay out of.
	// With -trimpath, the build cache serves them although their directory differs in each run.
	run(t, root, nil, "go", "mod", "download")
	env = append(env,
		"GOPROXY=file://"+run(t, root, nil, "go", "env", "GOMODCACHE")+"/cache/download",
		"GOPRIVATE="+module, "GONOPROXY="+module, "GOSUMDB=off",
		"GOMODCACHE="+filepath.Join(home, "modules"), "GOFLAGS=-modcacherw -pgo=off -trimpath", "GOBIN="+home,
	)
	run(t, home, env, "go", "install", module+"/cmd/limitkv@latest")
	assert.Equal(t, "limitkv "+version, run(t, home, nil, filepath.Join(home, "limitkv"), "--version"))
}
