package envoy

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// scrape returns the series that are not 0, each named by its metric and its labels' values.
func (r *rig) scrape() map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(r.service.config)
	families, err := registry.Gather()
	require.NoError(r.t, err)
	series := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.Metric {
			name := strings.TrimPrefix(family.GetName(), "limitkv_envoy_")
			for _, label := range metric.Label {
				name += " " + label.GetValue()
			}
			if value := metric.GetCounter().GetValue() + metric.GetGauge().GetValue(); value != 0 {
				series[name] = value
			}
		}
	}
	return series
}

func TestMetricsCountHitsAndSurviveAReload(t *testing.T) {
	r := newRig(t)
	r.expect("ten=a+7 -> OK 3", "ten=a+2 trial=a+3 -> OK 1 0", "ten=a+4 -> OVER_LIMIT over", "ten=a-1 seen=é:\" -> OK 0 9")
	want := map[string]float64{
		"calls_total ok": 3, "calls_total over_limit": 1,
		"hits_total d within_limit ten": 9, "near_limit_total d ten": 1, "hits_total d over_limit ten": 4, "hits_total d refunded ten": 1,
		"hits_total d shadow_over_limit trial": 3, `hits_total d within_limit seen=%C3%A9%3A"`: 1,
	}
	assert.Equal(t, want, r.scrape())

	require.Error(t, r.load("domain: ["))
	want["config_failing"] = 1
	assert.Equal(t, want, r.scrape())
	r.expect("ten=a -> OVER_LIMIT over")

	require.NoError(t, r.load("{domain: d, descriptors: [{key: ten, rate_limit: {unit: minute, requests_per_unit: 20}}]}"))
	r.expect("ten=a trial=a -> OK 7 -")
	got := r.scrape()
	assert.InDelta(t, 10, got["hits_total d within_limit ten"], 0)
	assert.NotContains(t, got, "hits_total d shadow_over_limit trial")
	assert.NotContains(t, got, "config_failing")
}

func TestCallersCannotMakeEndlessSeries(t *testing.T) {
	r := newRig(t)
	for i := range maxDetailedSeries + 5 {
		require.NoError(t, r.service.answer(&call{message: encode(t, fmt.Sprint("seen=", i))}))
	}
	series := r.scrape()
	assert.Len(t, series, maxDetailedSeries+2)
	assert.InDelta(t, 5, series["hits_total d within_limit seen"], 0)
}
