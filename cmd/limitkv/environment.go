package main

import (
	"cmp"
	"log/slog"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

const variablePrefix = "LIMITKV_"

// secretVariables have no flag of the same name.
var secretVariables = []string{"LIMITKV_PASSWORD", "LIMITKV_ADMIN_PASSWORD", "LIMITKV_CLUSTER_SECRET", "LIMITKV_UPSTREAM_PASSWORD"}

// ignoredVariablePattern matches the NAME=value entries that Kubernetes and Docker links inject for
// a service named limitkv or limitkv-*, and the settings of test builds.
var ignoredVariablePattern = regexp.MustCompile(`^LIMITKV_(FAULT_|(\w+_)?(` +
	`SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)\w*=|NAME=/|ENV_\w+=))`)

// warnAboutUnknownVariables logs each LIMITKV_ variable that no command reads. It is not an error, because
// scripts and applications in the same environment may use the prefix. Values are never logged.
func warnAboutUnknownVariables(root *kong.Node, environment []string) {
	validNames := append(listFlagVariables(root), secretVariables...)
	for _, entry := range environment {
		name, _, _ := strings.Cut(entry, "=")
		if !strings.HasPrefix(strings.ToUpper(name), variablePrefix) || slices.Contains(validNames, name) || ignoredVariablePattern.MatchString(entry) {
			continue
		}
		nearestName := slices.MinFunc(validNames, func(a, b string) int {
			return cmp.Compare(computeEditDistance(strings.ToUpper(name), a), computeEditDistance(strings.ToUpper(name), b))
		})
		slog.Warn("ignoring an unknown environment variable", "name", name, "nearest_valid_name", nearestName)
	}
}

func listFlagVariables(node *kong.Node) (names []string) {
	for _, flag := range node.Flags {
		for _, name := range flag.Envs {
			if strings.HasPrefix(name, variablePrefix) {
				names = append(names, name)
			}
		}
	}
	for _, child := range node.Children {
		names = append(names, listFlagVariables(child)...)
	}
	return names
}

// computeEditDistance returns the Levenshtein distance between the bytes of a and b.
func computeEditDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			substitution := diagonal
			if a[i] != b[j] {
				substitution++
			}
			diagonal = row[j+1]
			row[j+1] = min(substitution, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
