// An HTTP server on a free loopback port. Each request starts goroutines, grows their stacks and
// makes garbage, so the scheduler and the garbage collector are busy too.
package main

import (
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log"
	"math/rand"
	"net"
	"net/http"
	"regexp"
	"sort"
	"sync"
	"time"
)

type order struct {
	Customer string
	Placed   time.Time
	Prices   map[string]float64
}

var (
	digits      = regexp.MustCompile(`\d+`)
	compressors = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}
	recent      sync.Map
)

func fetchOrder(customer string, results chan<- order) {
	prices := map[string]float64{}
	for i := 0; i < 12; i++ {
		prices[fmt.Sprintf("item-%d", rand.Intn(1000))] = rand.Float64()
	}
	text, _ := json.Marshal(order{digits.ReplaceAllString(customer, "#$0"), time.Now(), prices})
	var result order
	json.Unmarshal(text, &result)
	recent.Store(rand.Intn(5000), result)
	results <- result
}

func serveOrders(response http.ResponseWriter, request *http.Request) {
	orders, results := make([]order, 4), make(chan order)
	for range orders {
		go fetchOrder(request.FormValue("customer"), results)
	}
	for i := range orders {
		orders[i] = <-results
	}
	sort.Slice(orders, func(i, j int) bool { return orders[i].Placed.Before(orders[j].Placed) })
	body, _ := json.Marshal(orders)
	response.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256(body)))
	response.Header().Set("Content-Encoding", "gzip")
	compressor := compressors.Get().(*gzip.Writer)
	defer compressors.Put(compressor)
	compressor.Reset(response)
	compressor.Write(body)
	compressor.Close()
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	log.Print("listening on ", listener.Addr())
	http.HandleFunc("/orders", serveOrders)
	log.Fatal(http.Serve(listener, nil))
}
