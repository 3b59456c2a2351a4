from agent.relay.main import main

main()
