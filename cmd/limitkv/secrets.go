package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/limitkv/limitkv/internal/secret"
	"github.com/limitkv/limitkv/internal/watch"
)

const (
	// minSecretBytes keeps a cluster secret from being guessed offline.
	minSecretBytes = 16
	// maxTextBytes is several times the size of a bundle of all public authorities.
	maxTextBytes = 4 << 20
)

// readText reads a file as an editor may have saved it, with a byte order mark or in UTF-16.
func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxTextBytes+1))
	if len(text) > maxTextBytes {
		return nil, fmt.Errorf("%s is over %d MiB", path, maxTextBytes>>20)
	}
	return text, err
}

// rereadable reports whether a path is given and is not a pipe, which can be read only once.
func rereadable(path string) bool {
	info, err := os.Stat(path)
	return err == nil && (info.Mode().IsRegular() || info.IsDir())
}

// keepLoaded calls load now, and again whenever the files change or the process gets SIGHUP.
// load must change nothing if it fails. Only the first failure is returned; later ones are logged.
func (s *server) keepLoaded(what string, load func() error, files ...string) error {
	files = slices.DeleteFunc(files, func(file string) bool { return file == "" })
	watcher := watch.New(files...)
	if err := load(); err != nil {
		return err
	}
	if len(files) == 0 || slices.ContainsFunc(files, func(file string) bool { return !rereadable(file) }) {
		return nil
	}
	s.background.Go(func() {
		watcher.Run(s.background.Context(), func() {
			s.reloading.Lock()
			defer s.reloading.Unlock()
			if err := load(); err != nil {
				slog.Error("cannot reload "+what+", so the old value stays in use", "error", err)
				return
			}
			slog.Info("reloaded " + what)
		})
	})
	return nil
}

// secretSource is the two ways of giving a secret.
type secretSource struct{ flag, file, variable string }

// read returns the secret's values, or none if it is not given.
func (s secretSource) read() (values []string, err error) {
	switch fromEnvironment := os.Getenv(s.variable); {
	case s.file != "" && fromEnvironment != "":
		return nil, fmt.Errorf("give %s or %s, not both", s.flag, s.variable)
	case fromEnvironment != "":
		values, err = secret.ParseOne(fromEnvironment)
	case s.file != "":
		var text []byte
		if text, err = readText(s.file); err != nil {
			return nil, named(s.flag, err)
		}
		values, err = secret.ParseLines(string(text))
	}
	if err != nil {
		return nil, fmt.Errorf("%s or %s %w", s.flag, s.variable, err)
	}
	return values, nil
}

func (a *access) passwordSource() secretSource {
	return secretSource{"--password-file", a.PasswordFile, "LIMITKV_PASSWORD"}
}

func (a *access) adminPasswordSource() secretSource {
	return secretSource{"--admin-password-file", a.AdminPasswordFile, "LIMITKV_ADMIN_PASSWORD"}
}

// passwords returns the two passwords that a client should use. Each is empty if it is not given.
func (a *access) passwords() (password, admin string, err error) {
	first := func(source secretSource) (string, error) {
		values, err := source.read()
		if len(values) == 0 {
			return "", err
		}
		return values[0], nil
	}
	password, err = first(a.passwordSource())
	admin, adminErr := first(a.adminPasswordSource())
	return password, admin, errors.Join(err, adminErr)
}

// loadSecret keeps a set up to date with its source. check may refuse the new values.
func (s *server) loadSecret(what string, set *secret.Set, source secretSource, check func(value string) error) error {
	return s.keepLoaded(what, func() error {
		values, err := source.read()
		if err != nil {
			return err
		}
		for _, value := range values {
			if err := check(value); err != nil {
				return err
			}
		}
		set.Replace(values)
		return nil
	}, source.file)
}

func (s *server) loadPasswords() error {
	password, admin := new(secret.Set), new(secret.Set)
	s.redis.Password, s.redis.AdminPassword = password, admin
	notIn := func(other *secret.Set) func(string) error {
		return func(value string) error {
			if other.Accepts([]byte(value)) {
				return errors.New("the admin password must differ from the clients' password")
			}
			return nil
		}
	}
	if err := s.loadSecret("the password", password, s.flags.passwordSource(), notIn(admin)); err != nil {
		return err
	}
	return s.loadSecret("the admin password", admin, s.flags.adminPasswordSource(), notIn(password))
}

// clusterSecret returns the peers' secret, which is empty if it is not given.
func (s *server) clusterSecret() (*secret.Set, error) {
	set, source := new(secret.Set), secretSource{"--cluster-secret-file", s.flags.ClusterSecretFile, "LIMITKV_CLUSTER_SECRET"}
	return set, s.loadSecret("the cluster secret", set, source, func(value string) error {
		if len(value) < minSecretBytes {
			return fmt.Errorf("the cluster secret must be at least %d bytes on each line: make one with openssl rand -hex 32", minSecretBytes)
		}
		return nil
	})
}
