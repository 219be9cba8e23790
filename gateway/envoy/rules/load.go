package rules

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// maxFileBytes is four times what a Kubernetes ConfigMap can hold.
const maxFileBytes = 4 << 20

// Load reads a file, or all the files of a directory whatever their extension. Like a mounted
// ConfigMap's own files, hidden ones are left out, and so are editors' backups. It returns an
// error instead of using more than maxBytes of memory.
func Load(path string, maxBytes uint64) (*Set, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	l := newLoader(maxBytes)
	if !info.IsDir() {
		return l.set, l.addFile(path)
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if name := entry.Name(); !strings.HasPrefix(name, ".") && !strings.HasSuffix(name, "~") {
			if err := l.addFile(filepath.Join(path, name)); err != nil {
				return nil, err
			}
		}
	}
	if len(l.set.domains) == 0 {
		return nil, fmt.Errorf("%s has no file of rules", path)
	}
	return l.set, nil
}

func (l *loader) addFile(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		l.set.Warnings = append(l.set.Warnings, path+": subdirectories are not read")
		return nil
	case info.Size() > maxFileBytes:
		return fmt.Errorf("%s is over %d MiB", path, maxFileBytes>>20)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return l.add(path, text)
}
