package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/limitkv/limitkv/tests/testbed"
)

// exposed has, for each metric, the names of its labels and every name="value".
type exposed map[string][]string

const (
	labelPair = `\w+="[^"]*"`
	labelName = `(\w+)\s*(?:=|!=|!~)`
)

// scrapeClusterNode returns the page that a node of a running cluster serves. The node is in a
// region, and has policies and gateways, so that it has every metric.
func scrapeClusterNode(t *testing.T) string {
	home, gateway := testbed.NewServer(binary, t.TempDir()), testbed.FreeAddr()
	nodes := testbed.NewCluster(binary, t.TempDir(), "--upstream", home.Addr, "--request-timeout", "10s")
	nodes[0].Flags = append(nodes[0].Flags, "--check-addr", gateway, "--envoy-config", root+"/deploy/gateways/ratelimit.yaml")
	web := nodes[0].EnableHTTP()
	nodes = append(nodes, home)
	defer nodes.Kill()
	require.NoError(t, nodes.Start())

	rdb := nodes[0].Client()
	defer rdb.Close()
	require.NoError(t, rdb.Do(t.Context(), "RL.POLICY", "SET", "plan", "real", "fixed", 9, "1h", "AND", "trial", "fixed", 5, "1h", "SHADOW").Err())
	const hit = `{"domain": "edge", "descriptors": [{"entries": [{"key": "api_key", "value": "k"}]}]}`
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+gateway+"/json", strings.NewReader(hit))
	require.NoError(t, err)
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusOK, response.StatusCode)

	_, page, err := web.Get("/metrics")
	require.NoError(t, err)
	return page
}

func parseExposed(page string) exposed {
	metrics := exposed{"up": nil} // Prometheus adds this one.
	for _, sample := range regexp.MustCompile(`(?m)^(\w+)(.*)`).FindAllStringSubmatch(page, -1) {
		metrics[sample[1]] = slices.Concat(metrics[sample[1]], find(labelName, sample[2]), find(labelPair, sample[2]))
	}
	return metrics
}

// unknown lists the metrics, labels and label values that a query, or the text shown with
// its results, names in vain.
func (metrics exposed) unknown(query, text string) (names []string) {
	const grouping = `\b(?:by|without|on|ignoring) *\(([^)]*)\)`
	var labels []string
	missing := func(have []string, wanted ...string) {
		for _, label := range wanted {
			name, _, _ := strings.Cut(label, "=")
			if name != "job" && name != "instance" && !slices.Contains(have, label) {
				names = append(names, label)
			}
		}
	}
	// Without groupings, ranges, operators and functions, the words that are left are metrics.
	bare := regexp.MustCompile(grouping+`|\[.*?\]|\b(?:and|or|unless)\b`).ReplaceAllString(query, "")
	bare = regexp.MustCompile(`\w+ *\(`).ReplaceAllString(bare, "(")
	for _, selector := range regexp.MustCompile(`\b([a-zA-Z_]\w*)(\{.*?\})?`).FindAllStringSubmatch(bare, -1) {
		have, ok := metrics[selector[1]]
		if !ok {
			names = append(names, selector[1])
		}
		missing(have, slices.Concat(find(labelName, selector[2]), find(labelPair, selector[2]))...)
		labels = append(labels, have...)
	}
	missing(labels, find(`\w+`, strings.Join(find(grouping, query), " "))...)
	missing(labels, find(`\{\{ *(?:\$labels\.)?(\w+)`, text)...)
	return names
}

func TestMonitoringNamesOnlyWhatANodeExposes(t *testing.T) {
	page := scrapeClusterNode(t)
	metrics := parseExposed(page)

	t.Run("the check finds mistakes", func(t *testing.T) {
		for mistake, query := range map[string]string{
			"limitkv_decision_total": `sum(rate(limitkv_decision_total[5m]))`,
			"kind":                   `sum by (kind) (limitkv_decisions_total)`,
			"outcome":                `limitkv_errors_total{outcome=~"denied"}`,
			`outcome="refused"`:      `limitkv_keys / limitkv_decisions_total{job="a",outcome="refused"}`,
		} {
			assert.Equal(t, []string{mistake}, metrics.unknown(query, ""))
		}
		assert.Equal(t, []string{"key", "node"}, metrics.unknown("limitkv_keys", "{{key}} {{ $labels.node }}"))
	})

	t.Run("alerts", func(t *testing.T) {
		var file struct {
			Groups []struct {
				Rules []struct {
					Alert, Expr string
					Annotations map[string]string
				}
			}
		}
		require.NoError(t, yaml.Unmarshal([]byte(read(t, "deploy/prometheus-alerts.yaml")), &file))
		require.NotEmpty(t, file.Groups)
		for _, group := range file.Groups {
			require.NotEmpty(t, group.Rules)
			for _, rule := range group.Rules {
				require.NotEmpty(t, rule.Expr, rule.Alert)
				assert.Empty(t, metrics.unknown(rule.Expr, fmt.Sprint(rule.Annotations)), rule.Alert)
			}
		}
	})

	t.Run("dashboard", func(t *testing.T) {
		var dashboard struct {
			Templating struct {
				List []struct{ Name, Type, Query string }
			}
			Panels []struct {
				Title   string
				Targets []struct{ Expr, LegendFormat string }
			}
		}
		require.NoError(t, json.Unmarshal([]byte(read(t, "deploy/grafana-dashboard.json")), &dashboard))
		require.NotEmpty(t, dashboard.Panels)
		for _, panel := range dashboard.Panels {
			require.NotEmpty(t, panel.Targets, panel.Title)
			for _, target := range panel.Targets {
				assert.Empty(t, metrics.unknown(target.Expr, target.LegendFormat), panel.Title)
			}
		}
		for _, variable := range dashboard.Templating.List {
			if variable.Type == "query" {
				query := regexp.MustCompile(`label_values\((.*), (\w+)\)`).ReplaceAllString(variable.Query, "sum by ($2) ($1)")
				assert.Empty(t, metrics.unknown(query, ""), variable.Name)
			}
		}
	})

	t.Run("the manual lists every metric", func(t *testing.T) {
		manual := read(t, "docs/operations.md") + read(t, "docs/gateways.md") + read(t, "docs/regions.md")
		assert.Equal(t, find(`# TYPE (limitkv_\w+)`, page), find("`(limitkv_\\w+)", manual))
	})
}
