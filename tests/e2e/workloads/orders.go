// An HTTP server and its clients on loopback, which stop after the given number of requests each.
package main

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"sync"
	"time"
)

type order struct {
	Name  string
	Time  time.Time
	Items map[string]int
}

func serve(w http.ResponseWriter, r *http.Request) {
	orders := make([]order, 8)
	for i := range orders {
		orders[i] = order{r.URL.Path, time.Now(), map[string]int{strconv.Itoa(i): i}}
	}
	var out io.Writer = w
	if r.URL.Path == "/0" {
		compressed := gzip.NewWriter(w)
		defer compressed.Close()
		out = compressed
	}
	json.NewEncoder(out).Encode(orders)
}

func fetch(url string, requests int, done *sync.WaitGroup) {
	defer done.Done()
	client := http.Client{Transport: &http.Transport{}}
	for i := 0; i < requests; i++ {
		response, err := client.Get(url + "/" + strconv.Itoa(i%32))
		if err != nil {
			panic(err)
		}
		io.ReadAll(response.Body)
		response.Body.Close()
	}
}

func main() {
	requests, _ := strconv.Atoi(os.Args[1])
	server := httptest.NewServer(http.HandlerFunc(serve))
	var done sync.WaitGroup
	for i := 0; i < 16; i++ {
		done.Add(1)
		go fetch(server.URL, requests, &done)
	}
	done.Wait()
}
