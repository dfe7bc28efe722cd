defaults: ["16"]
