package peer

import (
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"math/big"
	"slices"
	"sync"

	"github.com/limitkv/limitkv/internal/secret"
)

// stretchRounds slows the guessing of a secret from its public key, which anyone who can
// reach the peer port may see.
const stretchRounds = 100_000

// key is the key pair that every node derives from one value of the cluster secret.
type key struct {
	secret      string
	public      ed25519.PublicKey
	certificate tls.Certificate
}

func deriveKey(secret string) (key, error) {
	seed, err := pbkdf2.Key(sha256.New, secret, []byte("limitkv peer key"), stretchRounds, ed25519.SeedSize)
	if err != nil {
		return key{}, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	return key{secret, private.Public().(ed25519.PublicKey), tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: private}}, err
}

// keyring has a key for each current value of the cluster secret.
type keyring struct {
	secrets *secret.Set

	mu   sync.Mutex
	keys []key
}

// noSecret is what a cluster on loopback may use.
var noSecret = []string{""}

func (r *keyring) values() []string {
	if values := r.secrets.Values(); len(values) > 0 {
		return values
	}
	return noSecret
}

// current returns the keys, the one to present first. It derives only those that are new.
func (r *keyring) current() ([]key, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var keys []key
	for _, value := range r.values() {
		if known := slices.IndexFunc(r.keys, func(k key) bool { return k.secret == value }); known >= 0 {
			keys = append(keys, r.keys[known])
			continue
		}
		derived, err := deriveKey(value)
		if err != nil {
			return nil, err
		}
		keys = append(keys, derived)
	}
	r.keys = keys
	return keys, nil
}
