package deploy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/limitkv/limitkv/cluster"
)

func TestFilesNameOnlySettingsThatExist(t *testing.T) {
	const variable = `LIMITKV_[A-Z_]+`
	known := find(variable, run(t, "", nil, binary, "--help"))
	for _, name := range []string{
		"Dockerfile", "deploy/compose.yaml", "deploy/kubernetes.yaml", "docs/operations.md", "docs/clients.md",
	} {
		used := find(variable, read(t, name))
		require.NotEmpty(t, used, name)
		assert.Subset(t, known, used, name)
	}
}

func TestDockerfile_InstallsCABundle(t *testing.T) {
	// This is the first path that crypto/x509 reads on Linux.
	const bundlePath = "/etc/ssl/certs/ca-certificates.crt"
	dockerfile := read(t, "Dockerfile")
	finalStage := dockerfile[strings.LastIndex(dockerfile, "\nFROM "):]
	assert.Contains(t, finalStage, "\nCOPY --from=build "+bundlePath+" "+bundlePath+"\n")
}

func TestOperationsPageListsEveryFlag(t *testing.T) {
	flags := find(`(?m)^ +(--[a-z-]+)`, run(t, "", nil, binary, "--help"))
	assert.Equal(t, flags, find("(?m)^\\| `(--[a-z-]+)", read(t, "docs/operations.md")))
}

// peerHosts reads a node's variables as the server does, and returns each peer's host.
func peerHosts(t *testing.T, env map[string]string) map[string]string {
	t.Helper()
	peers, err := cluster.ParsePeers(env["LIMITKV_PEERS"])
	require.NoError(t, err)
	for id, address := range peers {
		host, port, _ := net.SplitHostPort(address)
		assert.Equal(t, ":"+port, env["LIMITKV_RAFT_ADDR"], "peers must dial the port that is listened on")
		peers[id] = host
	}
	for _, secret := range []string{"LIMITKV_PASSWORD", "LIMITKV_CLUSTER_SECRET"} {
		assert.NotEmpty(t, env[secret]+env[secret+"_FILE"], secret)
	}
	return peers
}

func TestComposeServicesAreEachOthersPeers(t *testing.T) {
	var file struct {
		Services map[string]struct {
			Command, Ports []string
			Environment    map[string]string
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(read(t, "deploy/compose.yaml")), &file))
	require.Len(t, file.Services, 3)
	hosts := map[string]string{}
	for name, service := range file.Services {
		hosts[service.Environment["LIMITKV_NODE_ID"]] = name
	}
	for _, service := range file.Services {
		assert.Equal(t, hosts, peerHosts(t, service.Environment))
		assert.Equal(t, []string{service.Environment["LIMITKV_ADVERTISE_ADDR"] + ":6379"}, service.Ports)
		assert.Empty(t, service.Command, "the health check would not see flags")
	}
}

// object is what these tests need of a Kubernetes Service, PodDisruptionBudget or StatefulSet.
type object struct {
	Kind     string
	Metadata struct{ Name string }
	Spec     struct {
		PublishNotReadyAddresses bool                  `yaml:"publishNotReadyAddresses"`
		PodManagementPolicy      string                `yaml:"podManagementPolicy"`
		ServiceName              string                `yaml:"serviceName"`
		MaxUnavailable           int                   `yaml:"maxUnavailable"`
		UpdateStrategy           struct{ Type string } `yaml:"updateStrategy"`
		Replicas                 int
		// Selector has a Service's labels at its top, and those of the other kinds under matchLabels.
		Selector struct {
			Labels      map[string]string `yaml:",inline"`
			MatchLabels map[string]string `yaml:"matchLabels"`
		}
		Template struct {
			Metadata struct{ Labels map[string]string }
			Spec     struct {
				EnableServiceLinks *bool `yaml:"enableServiceLinks"`
				Containers         []struct {
					Image          string
					Args           []string
					Env            []struct{ Name, Value string }
					ReadinessProbe struct {
						HTTPGet struct{ Path string } `yaml:"httpGet"`
					} `yaml:"readinessProbe"`
				}
				Volumes []struct{ Secret map[string]string }
			}
		}
	}
}

// parseObjects returns a manifest's objects by kind and name.
func parseObjects(t *testing.T, manifest string) map[string]object {
	t.Helper()
	objects := map[string]object{}
	for decoder := yaml.NewDecoder(strings.NewReader(manifest)); ; {
		var o object
		err := decoder.Decode(&o)
		if errors.Is(err, io.EOF) {
			return objects
		}
		require.NoError(t, err)
		objects[o.Kind+"/"+o.Metadata.Name] = o
	}
}

// checkStatefulSet checks that a set can found a cluster, and loses one pod at a time to updates
// and evictions. It returns the hosts of its pods.
func checkStatefulSet(t *testing.T, objects map[string]object, name string) map[string]string {
	t.Helper()
	set := objects["StatefulSet/"+name].Spec
	assert.Equal(t, "Parallel", set.PodManagementPolicy)
	assert.True(t, objects["Service/"+set.ServiceName].Spec.PublishNotReadyAddresses)
	assert.Equal(t, new(false), set.Template.Spec.EnableServiceLinks)
	require.Len(t, set.Template.Spec.Containers, 1)
	container := set.Template.Spec.Containers[0]
	assert.Empty(t, container.Args, "limitkv backup in the pod would not see flags")

	assert.Equal(t, "OnDelete", set.UpdateStrategy.Type, "RollingUpdate ignores the disruption budget")
	assert.Equal(t, "/readyz", container.ReadinessProbe.HTTPGet.Path)
	assert.Equal(t, 1, objects["PodDisruptionBudget/"+name].Spec.MaxUnavailable)
	for id, o := range objects {
		selected := o.Spec.Selector.MatchLabels
		if o.Kind == "Service" {
			selected = o.Spec.Selector.Labels
		}
		assert.Equal(t, set.Template.Metadata.Labels, selected, id)
	}

	env := map[string]string{}
	for _, v := range container.Env {
		env[v.Name] = strings.ReplaceAll(v.Value, "$(NAMESPACE)", "default")
	}
	hosts := peerHosts(t, env)
	require.Len(t, hosts, 3)
	assert.Len(t, hosts, set.Replicas)
	for i := range set.Replicas {
		pod := fmt.Sprint(name, "-", i)
		assert.Equal(t, pod+"."+set.ServiceName+".default.svc", hosts[pod])
	}
	return hosts
}

func TestStatefulSetCanFoundACluster(t *testing.T) {
	checkStatefulSet(t, parseObjects(t, read(t, "deploy/kubernetes.yaml")), "limitkv")
}

func TestTheManifestsRecipeMakesASecondShard(t *testing.T) {
	manifest := read(t, "deploy/kubernetes.yaml")
	recipe := find(`(?m)^# +(sed .*) \| kubectl apply`, manifest)
	require.Len(t, recipe, 1)
	first, second := parseObjects(t, manifest), parseObjects(t, run(t, root, nil, "sh", "-c", recipe[0]))
	hosts := checkStatefulSet(t, second, "limitkv-b")
	assert.Equal(t, []string{hosts["limitkv-b-0"] + ":7001"}, find(`RL.SHARD ADD b (\S+)`, manifest))

	for id := range second {
		assert.NotContains(t, first, id, "it would replace the first shard's")
	}
	a, b := first["StatefulSet/limitkv"].Spec.Template, second["StatefulSet/limitkv-b"].Spec.Template
	assert.NotEqual(t, a.Metadata.Labels, b.Metadata.Labels)
	assert.Equal(t, a.Spec.Containers[0].Image, b.Spec.Containers[0].Image)
	assert.Equal(t, a.Spec.Volumes, b.Spec.Volumes, "shards need the same secret")
}
