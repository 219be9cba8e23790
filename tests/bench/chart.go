//go:build linux

package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The chart's layout, in pixels.
const (
	chartWidth, plotLeft, plotRight = 1060, 600, 990
	plotTop, lineHeight             = 64, 18
)

// chart draws each advantage as a bar from 1x on a logarithmic scale, so a loss points left.
func chart(all []entry) string {
	all = slices.DeleteFunc(slices.Clone(all), func(e entry) bool { _, ok := e.advantage(); return !ok })
	low, high := -1.0, 1.0 // Powers of two.
	for _, e := range all {
		advantage, _ := e.advantage()
		low, high = min(low, math.Floor(math.Log2(advantage))), max(high, math.Ceil(math.Log2(max(advantage, e.goal.needed()))))
	}
	x := func(ratio float64) float64 { return plotLeft + (math.Log2(ratio)-low)/(high-low)*(plotRight-plotLeft) }
	bottom := plotTop + len(all)*lineHeight

	var svg strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	draw(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12">`, chartWidth, bottom+12)
	draw(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	draw(`<text x="12" y="22" font-size="15" font-weight="bold">How many times better limitkv is</text>`)
	draw(`<text x="12" y="40">Left of 1x it is worse. A black mark is a target. Orange: a missed target, or a loss where there is none.</text>`)
	for power := low; power <= high; power++ {
		ratio := math.Exp2(power)
		draw(`<path d="M%.1f %dV%d" stroke="#ddd"/><text x="%[1]f" y="%[4]d" text-anchor="middle">%s</text>`, x(ratio), plotTop, bottom, plotTop-6, times(ratio))
	}
	for i, e := range all {
		advantage, _ := e.advantage()
		y, colour := plotTop+i*lineHeight, "#2b7bba"
		if e.verdict() == "missed" || e.verdict() == "" && advantage < 1 {
			colour = "#e07b00"
		}
		label := strings.ReplaceAll(fmt.Sprintf("%s: %s, against %s", e.row.work, e.Metric, e.row.against), "`", "")
		draw(`<text x="%d" y="%d" text-anchor="end">%s</text>`, plotLeft-12, y+13, html.EscapeString(label))
		draw(`<rect x="%.1f" y="%d" width="%.1f" height="12" fill="%s"/>`, x(min(advantage, 1)), y+3, max(1, math.Abs(x(advantage)-x(1))), colour)
		if needed := e.goal.needed(); needed > 0 {
			draw(`<path d="M%.1f %dv16" stroke="#000" stroke-width="2"/>`, x(needed), y+1)
		}
		draw(`<text x="%.1f" y="%d">%s</text>`, x(max(advantage, e.goal.needed(), 1))+6, y+13, times(advantage))
	}
	draw(`</svg>`)
	return svg.String()
}
