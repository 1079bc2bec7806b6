// Prints an IPv4 address of each name, or "-". Fails if it cannot list the interfaces.
package main

import (
	"fmt"
	"net"
	"os"
)

func main() {
	for _, name := range os.Args[1:] {
		shown := "-"
		found, _ := net.LookupIP(name)
		for _, address := range found {
			if address.To4() != nil {
				shown = address.String()
			}
		}
		fmt.Println(shown)
	}
	if own, err := net.InterfaceAddrs(); len(own) == 0 {
		panic(err)
	}
}
