package gateways

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	bootstrap "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	route "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	filter "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ratelimit/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	manager "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/retry/host/previous_hosts/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/limitkv/limitkv/tests/testbed"
)

// envoyConfig is what an example's messages say about rate limiting.
type envoyConfig struct {
	filter *filter.RateLimit
	// keys has the key of each descriptor that Envoy would send.
	keys []string
}

// add merges YAML into a message, and validates that and every message within it, as Envoy would.
func (c *envoyConfig) add(value any, into proto.Message) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	parsed := into.ProtoReflect().New().Interface()
	if err := protojson.Unmarshal(text, parsed); err != nil {
		return err
	}
	proto.Merge(into, parsed)
	return protorange.Range(into.ProtoReflect(), func(path protopath.Values) error {
		message, ok := path.Index(-1).Value.Interface().(protoreflect.Message)
		if !ok {
			return nil
		}
		switch m := message.Interface().(type) {
		case *filter.RateLimit:
			c.filter = m
		case *route.RateLimit_Action_RemoteAddress:
			c.keys = append(c.keys, "remote_address")
		case *route.RateLimit_Action_RequestHeaders:
			c.keys = append(c.keys, m.DescriptorKey)
		}
		if m, ok := message.Interface().(interface{ ValidateAll() error }); ok {
			return m.ValidateAll()
		}
		return nil
	})
}

func parseEnvoy(t *testing.T, text string) (c envoyConfig, err error) {
	var file map[string]any
	require.NoError(t, yaml.Unmarshal([]byte(text), &file))
	return c, c.add(file, &bootstrap.Bootstrap{})
}

func parseIstio(t *testing.T, text string) (c envoyConfig) {
	var envoyFilter struct {
		Spec struct {
			Patches []struct {
				ApplyTo string `yaml:"applyTo"`
				Patch   struct{ Value map[string]any }
			} `yaml:"configPatches"`
		}
	}
	_, second, _ := strings.Cut(text, "\n---\n")
	require.NoError(t, yaml.Unmarshal([]byte(second), &envoyFilter))
	for _, p := range envoyFilter.Spec.Patches {
		patched := map[string]proto.Message{
			"HTTP_FILTER": &manager.HttpFilter{}, "VIRTUAL_HOST": &route.VirtualHost{Name: "site", Domains: []string{"*"}},
		}
		require.NoError(t, c.add(p.Patch.Value, patched[p.ApplyTo]))
	}
	return c
}

func TestEnvoyAndIstioExamplesAreValidAndMatchTheirRules(t *testing.T) {
	text := readExample(t, "envoy.yaml")
	_, err := parseEnvoy(t, strings.Replace(text, "domain: edge", `domain: ""`, 1))
	require.ErrorContains(t, err, "Domain", "the check reaches into a filter")
	envoy, err := parseEnvoy(t, text)
	require.NoError(t, err)

	n := withGateways(t, testbed.NewServer(binary, t.TempDir()), filepath.Join(examples, "ratelimit.yaml")).start(t)
	assert.NotContains(t, n.Log(), "WARN")
	for _, c := range []envoyConfig{envoy, parseIstio(t, readExample(t, "istio.yaml"))} {
		assert.True(t, c.filter.FailureModeDeny)
		assert.Contains(t, c.filter.RateLimitService.GrpcService.GetRetryPolicy().GetRetryOn(), "connect-failure")
		assert.Greater(t, c.filter.Timeout.AsDuration().Seconds(), 2.0, "that is the default --request-timeout")
		require.Equal(t, []string{"remote_address", "api_key"}, c.keys)
		for _, key := range c.keys {
			reply, err := n.call(t, c.filter.Domain, key, "v")
			require.NoError(t, err)
			assert.NotNil(t, reply.Statuses[0].CurrentLimit, key)
		}
	}
}
