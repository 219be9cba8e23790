//go:build clients

package clients

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/tests/testbed"
)

// language says how to run the snippets of docs/clients.md that are written in it.
type language struct {
	fence   string
	program []string
	// frame goes around a snippet, which defines check. It reads lists of arguments from
	// standard input and writes an answer for each, in JSON.
	frame string
}

var (
	javaScript = language{"js", []string{"node", "-e"}, `(async () => {
%s
for await (const line of require("readline").createInterface({ input: process.stdin })) {
  const answer = await check(...JSON.parse(line)).then((reply) => ({ reply }), (e) => ({ error: String(e) }));
  process.stdout.write(JSON.stringify(answer) + "\n");
}
})()`}
	python = language{"python", []string{"python3", "-c"}, `%s
import json, sys
for line in sys.stdin:
    try:
        answer = {"reply": check(*json.loads(line))}
    except Exception as e:
        answer = {"error": str(e)}
    print(json.dumps(answer), flush=True)`}
)

// script prepares a program in which the page's ports stand for addrs.
func (l language) script(ctx context.Context, code string, addrs []string, password string) *exec.Cmd {
	var ports []string
	for i, documented := range []string{"6379", "6380", "6381"} {
		_, port, _ := net.SplitHostPort(addrs[i%len(addrs)])
		ports = append(ports, documented, port)
	}
	cmd := exec.CommandContext(ctx, l.program[0], l.program[1], strings.NewReplacer(ports...).Replace(code))
	if password != "" {
		cmd.Env = append(os.Environ(), "LIMITKV_PASSWORD="+password)
	}
	return cmd
}

// connect returns a client's connect function, which runs a snippet in a process of its own.
func (l language) connect(snippet string) func(*testing.T, []string, string) check {
	return func(t *testing.T, addrs []string, password string) check {
		ctx, kill := context.WithCancel(t.Context())
		cmd := l.script(ctx, fmt.Sprintf(l.frame, snippet), addrs, password)
		var complaints bytes.Buffer
		cmd.Stderr = &complaints
		in, err := cmd.StdinPipe()
		require.NoError(t, err)
		out, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		t.Cleanup(func() {
			kill()
			if err := cmd.Wait(); t.Failed() {
				t.Logf("%s: %v\n%.2000s", l.program[0], err, &complaints)
			}
		})

		requests, answers := json.NewEncoder(in), json.NewDecoder(out)
		return func(args ...string) ([]int64, error) {
			defer time.AfterFunc(testbed.Patience, kill).Stop()
			var answer struct {
				Reply []int64
				Error string
			}
			if err := errors.Join(requests.Encode(args), answers.Decode(&answer)); err != nil {
				return nil, fmt.Errorf("the script has ended: %w", err)
			}
			if answer.Error != "" {
				return nil, errors.New(answer.Error)
			}
			return answer.Reply, nil
		}
	}
}

// These snippets make no client, but follow any of redis-py's or of ioredis's.
const pipelineSnippet, expressSnippet = "redis-py-pipeline", "express"

// loadScriptedClients returns a client for each JavaScript and Python connection snippet.
func loadScriptedClients(t *testing.T) (clients []client) {
	for _, l := range []language{javaScript, python} {
		found := snippets(t, l.fence)
		delete(found, pipelineSnippet)
		delete(found, expressSnippet)
		for _, name := range slices.Sorted(maps.Keys(found)) {
			clients = append(clients, client{
				name: name, plain: strings.HasSuffix(name, "-plain"), rides: name == "ioredis-sentinel", connect: l.connect(found[name]),
			})
		}
	}
	require.Len(t, clients, 9, "three libraries in three modes")
	return clients
}

func TestScriptedClients(t *testing.T) {
	clients := loadScriptedClients(t)
	runSingleNodeScenarios(t, clients)
	runFailoverScenarios(t, clients)
}

func TestRedisPyDefaultPipeline(t *testing.T) {
	leader, followers := threeNodes(t, "")
	found := snippets(t, python.fence)
	for i, name := range []string{"redis-py-plain", "redis-py-sentinel", "redis-py-cluster"} {
		code := found[name] + found[pipelineSnippet] + "print(user[:3], address[:3])"
		output, err := python.script(t.Context(), code, append(followers.Addrs(), leader.Addr), "").CombinedOutput()
		require.NoError(t, err, "%s: %s", name, output)
		assert.Equal(t, fmt.Sprintf("[1, 100, %d] [1, 1000, %d]\n", 99-i, 999-i), string(output), name)
	}
}
