package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// mockKubectl models three pods, each a file "revision,ready", under a disruption budget of one
// unavailable pod. It logs each eviction. An evicted pod is replaced by one that is not ready.
const mockKubectl = `#!/usr/bin/env bash
shift 2 # --namespace prod
case "$1 $2" in
"get poddisruptionbudget") cat budget ;;
"get statefulset") [[ -e observed ]] && echo prod,2,2,new,3 || echo prod,2,1,old,3 ;;
"get pods") for pod in limitkv-?; do echo "$pod,uid,$(<"$pod"),"; done ;;
"create --raw")
	pod=${3#/api/v1/namespaces/prod/pods/}
	pod=${pod%/eviction}
	[[ $(cat) == *'"kind":"Eviction","metadata":{"name":"'$pod'"}'* ]] || exit 2
	for other in limitkv-?; do
		[[ $other == "$pod" || $(<"$other") == *True ]] || { echo "disruption budget exceeded"; exit 1; }
	done
	echo new,False >"$pod"
	echo "$pod" >>evictions ;;
*) echo "unexpected command: $*" >&2; exit 2 ;;
esac
`

// mockSleep advances the model by one step: the controller observes the manifest, and updated pods
// become ready.
const mockSleep = `#!/usr/bin/env bash
touch observed
for pod in limitkv-?; do [[ $(<"$pod") != new,False ]] || echo new,True >"$pod"; done
`

func TestKubernetesUpdate(t *testing.T) {
	script, err := filepath.Abs(root + "/deploy/kubernetes-update.sh")
	require.NoError(t, err)
	for name, test := range map[string]struct {
		files             map[string]string
		timeoutSeconds    string
		expectedEvictions string
		expectedError     string
	}{
		"all pods are ready": {expectedEvictions: "limitkv-0 limitkv-1 limitkv-2"},
		"an outdated pod is down": {
			files: map[string]string{"limitkv-1": "old,False"}, expectedEvictions: "limitkv-1 limitkv-0 limitkv-2",
		},
		"an updated pod stays down": {
			files: map[string]string{"limitkv-0": "new,False", "observed": ""}, timeoutSeconds: "0",
			expectedError: "timed out after 0s: 0 of 3 pods are updated and ready; limitkv-2: disruption budget exceeded",
		},
		"no pod is outdated":          {files: map[string]string{"limitkv-0": "new,True", "limitkv-1": "new,True", "limitkv-2": "new,True"}},
		"the budget permits two pods": {files: map[string]string{"budget": "2"}, expectedError: `maxUnavailable is "2", expected 1`},
	} {
		t.Run(name, func(t *testing.T) {
			directory := t.TempDir()
			defaults := map[string]string{
				"kubectl": mockKubectl, "sleep": mockSleep, "budget": "1", "evictions": "",
				"limitkv-0": "old,True", "limitkv-1": "old,True", "limitkv-2": "old,True",
			}
			for _, files := range []map[string]string{defaults, test.files} {
				for file, content := range files {
					require.NoError(t, os.WriteFile(filepath.Join(directory, file), []byte(content), 0o700))
				}
			}
			cmd := exec.CommandContext(t.Context(), script, "limitkv", "--namespace", "prod")
			cmd.Dir = directory
			cmd.Env = append(os.Environ(), "PATH="+directory+":"+os.Getenv("PATH"), "TIMEOUT_SECONDS="+test.timeoutSeconds)
			output, err := cmd.CombinedOutput()
			assert.Equal(t, test.expectedError != "", err != nil, "%s", output)
			assert.Contains(t, string(output), test.expectedError)
			evictions, err := os.ReadFile(filepath.Join(directory, "evictions"))
			require.NoError(t, err)
			assert.Equal(t, test.expectedEvictions, strings.Join(strings.Fields(string(evictions)), " "))
		})
	}
}
